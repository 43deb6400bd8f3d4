"""Keeps a copy of a module on each rank in step, by averaging gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from plait import _C, comm
from plait._tensor import Tensor
from plait.autograd import no_grad
from plait.nn.modules.module import Module

__all__ = ["DistributedDataParallel"]

_Module = TypeVar("_Module", bound=Module)
# A checkpoint keeps only rank 0's buffers of these, since the next forward replaces the others'.
_sharing_buffers: weakref.WeakSet[Module] = weakref.WeakSet()


class _Reducer:
    """Sums each bucket of gradients on a second stream while the backward pass goes on.

    Buckets start in one fixed order, whatever order their gradients arrive in on each rank.
    """

    def __init__(self, bucket_size: int) -> None:
        self._bucket_size = bucket_size
        self._buckets: list[Sequence[Tensor]] = []
        self._watched: set[Tensor] = set()
        self._arrived: set[int] = set()
        self._started: list[_C.Pending] = []

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Takes in the trained parameters that are new, such as those of a layer just unfrozen."""
        new = [one for one in parameters if one.requires_grad and one not in self._watched]
        self._watched.update(new)
        # The last layers have their gradients first.
        order, size = new[::-1], self._bucket_size
        self._buckets += [order[i : i + size] for i in range(0, len(order), size)]
        for parameter in new:
            parameter.register_post_accumulate_grad_hook(self._take)

    def forget_broken_pass(self) -> None:
        """A backward pass that raised never reached its end."""
        started, self._started = self._started, []
        self._arrived.clear()
        for pending in started:
            pending.wait()

    def _take(self, parameter: Tensor) -> None:
        if not self._arrived:
            _C.after_backward(self._finish)
        self._arrived.add(id(parameter))
        while len(self._started) < len(self._buckets):
            bucket = self._buckets[len(self._started)]
            if any(one.requires_grad and id(one) not in self._arrived for one in bucket):
                return
            self._start(bucket)

    @no_grad()
    def _start(self, bucket: Sequence[Tensor]) -> None:
        grads = []
        for parameter in bucket:
            if not parameter.requires_grad:
                continue
            if parameter.grad is None:
                parameter.grad = parameter.new_zeros(parameter.shape)
            grads.append(parameter.grad.div_(_C.world_size()))
        self._started.append(_C.start_all_reduce(grads))

    def _finish(self) -> None:
        for bucket in self._buckets[len(self._started) :]:
            self._start(bucket)
        self.forget_broken_pass()


def _copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """The write does not count as a change to what autograd has saved.

    Only the receiving ranks would count it, so they alone would refuse an earlier forward's graph.
    """
    for tensor in tensors:
        comm.broadcast(_C.untracked(tensor), 0)


def DistributedDataParallel(
    module: _Module,
    *,
    broadcast_buffers: bool = True,
    broadcast_parameters: bool = True,
    bucket_size: int = 10,
    use_bucket: bool = True,
) -> _Module:
    """Adds hooks to `module` that average its gradients over all ranks, and returns it.

    Parameters are copied from rank 0 once, and buffers before each forward. A parameter that a
    rank did not use adds zero. `bucket_size` parameters are reduced together.
    """
    if bucket_size < 1:
        raise ValueError(f"DistributedDataParallel: bucket_size must be positive: {bucket_size}")
    for name, parameter in module.named_parameters():
        if parameter.is_global:
            raise AssertionError(
                f"DistributedDataParallel: {name} is global; a module of global tensors is data "
                "parallel as soon as its input is split"
            )
    if broadcast_parameters:
        _copy_from_first_rank(module.parameters())
    reducer = _Reducer(bucket_size if use_bucket else 1)
    reducer.watch(module.parameters())

    def before_forward(module: Module, args: Any) -> None:
        reducer.forget_broken_pass()
        reducer.watch(module.parameters())
        if broadcast_buffers:
            _copy_from_first_rank(module.buffers())

    module.register_forward_pre_hook(before_forward)
    if broadcast_buffers:
        _sharing_buffers.add(module)
    return module
