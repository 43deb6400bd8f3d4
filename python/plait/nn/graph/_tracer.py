"""Follows the modules and the backward pass of a `build` that is being traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plait import _C, _tracing
from plait._ops.layouts import empty_alike
from plait._tensor import Tensor
from plait.nn.graph import _arguments
from plait.nn.graph._config import GraphModule
from plait.nn.graph._formulas import Numbers, Progress
from plait.nn.graph._parts import Parts
from plait.nn.graph._varying import Varying
from plait.nn.modules.module import Module


class Tracer:
    """Between `__enter__` and `__exit__`, this thread's ops are recorded and not run."""

    def __init__(self, parts: Parts, paths: dict[int, str]) -> None:
        self.progress = Progress()
        self.numbers = Numbers(parts, self.progress)
        self.has_run_backward = self.is_in_build = False
        self._old_data: dict[int, tuple[Tensor, Tensor]] = {}
        self._copies_for_views: dict[int, tuple[Tensor, int, str]] = {}
        self._config, self._paths = parts.config, paths
        self.loss_scale: Any = Varying(self.numbers, ("loss scale",)) if parts.scaler else 1.0
        self.capture = _C.Capture()

    def __enter__(self) -> Tracer:
        _tracing.state.tracer = self
        return self

    def __exit__(self, *exception: object) -> None:
        _tracing.state.tracer = None
        self.capture.stop()

    def first_update(self) -> Varying:
        return Varying(self.numbers, ("first update",))

    def mixes(self, a: Tensor, b: Tensor) -> bool:
        """Whether one is narrow and the other wide, under mixed precision."""
        return {a.dtype, b.dtype} == {self._config.narrow_dtype, _C.dtype.float32}

    def note_new_data(self, tensor: Tensor) -> None:
        if id(tensor) not in self._old_data and not self.capture.has_made(tensor):
            self._old_data[id(tensor)] = tensor, tensor.detach()

    def put_back_data(self) -> list[tuple[str, Tensor, Tensor]]:
        """Undoes the assignments to `data`. Returns the tensors, each with what it was given."""
        replaced = []
        for tensor, old in self._old_data.values():
            replaced.append(("a tensor's data", tensor, tensor.detach()))
            tensor._set_data(old)
        return replaced

    def note_copy_for_view(self, copy: Tensor) -> None:
        """An index tensor with no axes gives a view in eager mode, where its value is known."""
        self._copies_for_views[id(copy)] = copy, copy._version, _C.user_line()

    def note_assigned(self, value: Tensor) -> None:
        """`x[i] += 1` writes to the copy, and then assigns it."""
        self._copies_for_views.pop(id(value), None)

    def check_no_write_is_lost(self) -> None:
        for copy, version, line in self._copies_for_views.values():
            if copy._version != version:
                raise RuntimeError(
                    f"in a graph's build, indexing with a tensor, at {line}, gives a copy, so a "
                    "write to it would be lost; assign to x[i], or clone() it first"
                )

    @contextmanager
    def scope(self, path: str) -> Iterator[None]:
        """Names the tensors that are made inside."""
        self.capture.enter_scope(path)
        try:
            yield
        finally:
            self.capture.leave_scope()

    def call_module(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.capture.enter_scope(self._paths.get(id(module)) or type(module).__name__)
        try:
            if (settings := self._config._modules.get(module)) is None:
                return module._call(args, kwargs)
            return self._call_as_set(module, settings, args, kwargs)
        finally:
            self.capture.leave_scope()

    def _call_as_set(
        self, module: Module, settings: GraphModule, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if settings.stage_placement is not None:
            moved = [
                _moved(x, settings.stage_placement) for x in _arguments.tensors_in((args, kwargs))
            ]
            args, kwargs = _arguments.with_leaves((args, kwargs), iter(moved))
        if not (settings.activation_checkpointing and self._config.training):
            return module._call(args, kwargs)
        self.capture.enter_checkpoint()
        try:
            return module._call(args, kwargs)
        finally:
            self.capture.leave_checkpoint()

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        if not self._config.training:
            raise RuntimeError("a graph's build may run a backward pass only after add_optimizer()")
        self.capture.set_phase(_C.Phase.backward)
        try:
            yield
        finally:
            self.capture.set_phase(_C.Phase.forward)

    def seeds(self, roots: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
        """The gradients that make each loss a mean over its elements and the micro-batches."""
        self.has_run_backward = True
        share = self.loss_scale / self._config.micro_batches
        return [
            _filled_like(root, share / max(root.numel(), 1)) if grad is None else grad * share
            for root, grad in zip(roots, grads, strict=True)
        ]


def _moved(x: Tensor, stage: _C.placement) -> Tensor:
    """On a mesh of other axes its SBP would mean nothing, so there it is left to the module."""
    can_move = x.is_global and x.placement != stage and len(x.sbp) == stage.ranks.ndim
    return x.to_global(stage) if can_move else x


def _filled_like(root: Tensor, value: Any) -> Tensor:
    seed = empty_alike(root, root.dtype)
    _C.fill_(seed, value)
    return seed
