"""Keeps a copy of a module on each rank in step, by averaging gradients."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from plait import _C, _device, comm
from plait._core import tracing
from plait._core.pytree import tree_leaves, tree_map
from plait._io.replicas import data_parallel_modules
from plait._tensor import Tensor
from plait.autograd import _passes
from plait.nn.modules._hooks import Hook
from plait.nn.modules.module import Module
from plait.nn.parallel._reducer import BucketLimit, Reducer

__all__ = ["DistributedDataParallel"]

_Module = TypeVar("_Module", bound=Module)
_NAME = "DistributedDataParallel"
_replicas: weakref.WeakKeyDictionary[Module, weakref.ref[_Replica]] = weakref.WeakKeyDictionary()
# All the buffers in and below these follow rank 0's, so a checkpoint keeps only those.
_sharing_buffers: weakref.WeakSet[Module] = weakref.WeakSet()


def _replicated_parameters(*, syncs: bool) -> list[Tensor]:
    """Those of the data-parallel modules that are outside `no_sync`, or of those inside it."""
    return [
        parameter
        for module, reference in _replicas.items()
        if (replica := reference()) is not None and replica._syncs() == syncs
        for parameter in module.parameters()
    ]


def _copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """The write does not count as a change to what autograd has saved.

    Only the receiving ranks would count it, so they alone would refuse an earlier forward's graph.
    """
    for tensor in tensors:
        comm.broadcast(_C.untracked(tensor), 0)


def _on_gpu(value: Any) -> Any:
    return value.cuda() if isinstance(value, Tensor) else value


class _Replica:
    """This rank's side of a data-parallel module. The module owns it, through its hooks."""

    def __init__(
        self, module: Module, limit: BucketLimit, *, copies_parameters: bool, moves_inputs: bool
    ) -> None:
        self._module = weakref.ref(module)
        self._copies_parameters, self._moves_inputs = copies_parameters, moves_inputs
        self._is_in_no_sync = self._buffers_may_differ = False
        self.members: set[Tensor] = set()
        self._uncopied: list[Tensor] = []
        # Bound methods would make a cycle, and the model would wait for the collector.
        proxy = weakref.proxy(self)
        self._reducer = Reducer(limit, lambda: proxy._syncs(), lambda: proxy.copy_state())
        self._watch(module)
        module._add_hook("before", Hook(self._before_forward, True, is_copied=False), True)
        module._add_hook("after", Hook(self._after_forward, False, is_copied=False), False)
        assert module._hooks is not None
        module._hooks.attributes.update(module=lambda own: own, no_sync=lambda _: self.no_sync)

    def retire(self) -> None:
        """Leaves the work to a newer wrapping of this module, or of one that holds it."""
        self._reducer.watch([])
        if (module := self._module()) is not None and module._hooks is not None:
            for hooks in module._hooks.by_kind.values():
                hooks[:] = [hook for hook in hooks if hook.is_copied]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients add up on each rank, and the next backward pass outside averages them."""
        was, self._is_in_no_sync = self._is_in_no_sync, True
        try:
            yield
        finally:
            self._is_in_no_sync = was

    def _syncs(self) -> bool:
        # Some training loops set PyTorch's attribute by hand, in place of `no_sync`.
        is_required = getattr(self._module(), "require_backward_grad_sync", True)
        return bool(is_required) and not self._is_in_no_sync

    def _watch(self, module: Module) -> None:
        parameters = list(module.parameters())
        if self._copies_parameters:
            self._uncopied += [each for each in parameters if each not in self.members]
        self.members = set(parameters)
        self._reducer.watch(parameters)

    def copy_state(self) -> None:
        """Takes rank 0's buffers, and its values of the parameters that are new."""
        uncopied, self._uncopied = self._uncopied, []
        _copy_from_first_rank(uncopied)
        if (module := self._module()) is not None and module in _sharing_buffers:
            _copy_from_first_rank(module.buffers())
        self._buffers_may_differ = False

    def _before_forward(self, module: Module, args: Any, kwargs: Any) -> Any:
        if _is_eager_forward():
            if _C.is_grad_enabled():
                self._watch(module)
            # After a whole step an evaluation sends nothing, so one rank may run it alone.
            trains = module.training and _C.is_grad_enabled()
            if (trains or self._buffers_may_differ) and self._syncs():
                self.copy_state()
            self._buffers_may_differ |= trains
        return tree_map(_on_gpu, (args, kwargs)) if self._moves_inputs else None

    def _after_forward(self, module: Module, args: Any, output: Any) -> None:
        if _is_eager_forward() and _C.is_grad_enabled():
            for tensor in tree_leaves(output):
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    self._reducer.watch_output(tensor)


def _is_eager_forward() -> bool:
    """False while a graph is traced, and when a backward pass computes the forward again."""
    return tracing.state.tracer is None and _passes.state.current is None


def _bucket_limit(bucket_cap_mb: float | None, bucket_size: int, use_bucket: bool) -> BucketLimit:
    if bucket_size < 1:
        raise ValueError(f"{_NAME}: bucket_size must be positive: {bucket_size}")
    if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
        raise ValueError(f"{_NAME}: bucket_cap_mb must not be negative: {bucket_cap_mb}")
    if not use_bucket:
        return BucketLimit(1, math.inf)
    if bucket_cap_mb is None:
        return BucketLimit(bucket_size, math.inf)
    return BucketLimit(math.inf, bucket_cap_mb * 2**20)


def _moves_inputs(module: Module, device_ids: Sequence[_device.DeviceLike] | None) -> bool:
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError(f"{_NAME}: a rank has one device, but device_ids is {list(device_ids)}")
    if not device_ids or not any(each.is_cuda for each in module.parameters()):
        return False
    return _device.is_gpu(_NAME, device_ids[0])


def _check_local(module: Module) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{_NAME}: expected a module, not {type(module).__name__}")
    for name, parameter in module.named_parameters():
        if parameter.is_global:
            raise AssertionError(
                f"{_NAME}: {name} is global; a module of global tensors is data parallel as soon "
                "as its input is split"
            )


def _retire_replicas_within(module: Module) -> None:
    for other in set(module.modules()).intersection(_replicas):
        if (replica := _replicas.pop(other)()) is not None:
            replica.retire()
        _sharing_buffers.discard(other)
        data_parallel_modules.discard(other)


def DistributedDataParallel(
    module: _Module,
    device_ids: Sequence[_device.DeviceLike] | None = None,
    output_device: _device.DeviceLike | None = None,
    dim: int = 0,
    broadcast_buffers: bool = True,
    init_sync: bool = True,
    process_group: None = None,
    bucket_cap_mb: float | None = None,
    find_unused_parameters: bool = False,
    check_reduction: bool = False,
    gradient_as_bucket_view: bool = False,
    static_graph: bool = False,
    *,
    broadcast_parameters: bool = True,
    bucket_size: int = 10,
    use_bucket: bool = True,
) -> _Module:
    """Adds hooks to `module` that average its gradients over all ranks, and returns it.

    It gains `no_sync()`, and `module`, which is itself. A deep copy or a pickle is a plain model.
    Parameters are copied from rank 0 once, and buffers before and after each training step.
    `bucket_size` parameters are reduced together, or else `bucket_cap_mb` MiB of them. All ranks
    call `load_state_dict`, of the module or its optimizer, and check that they load equal values.

    A parameter that only some ranks used has zero from the others, and one that none used gets no
    gradient. Unused parameters are always found, and gradients are summed where they lie, so
    `find_unused_parameters`, `static_graph` and `gradient_as_bucket_view` change nothing.

    The forward call decides whether a pass is under `no_sync()`. Hooks on a parameter see this
    rank's gradient, before it is averaged. `init_sync=False` or `broadcast_parameters=False` skips
    the copy of the parameters, and `broadcast_buffers=False` that of the buffers. With
    `device_ids`, inputs are moved to the module's GPU. `output_device` and `dim` have no effect.
    """
    _check_local(module)
    if process_group is not None:
        raise ValueError(
            f"{_NAME}: it averages over all ranks, so process_group must be None; for some of the "
            "ranks, use plait.shard with their placement"
        )
    limit = _bucket_limit(bucket_cap_mb, bucket_size, use_bucket)
    moves_inputs = _moves_inputs(module, device_ids)
    _retire_replicas_within(module)
    copies = broadcast_parameters and init_sync
    replica = _Replica(module, limit, copies_parameters=copies, moves_inputs=moves_inputs)
    _replicas[module] = weakref.ref(replica)
    data_parallel_modules.add(module)
    if broadcast_buffers:
        _sharing_buffers.add(module)
    if init_sync:
        replica.copy_state()
    return module
