"""Follows the modules and the backward pass of a `build` that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from plait import _C, _tracing
from plait._tensor import Tensor
from plait.nn.graph._config import GraphConfig
from plait.nn.graph._varying import Numbers, Varying
from plait.nn.modules.module import Module
from plait.sbp import broadcast, partial_sum


class Progress:
    """What a plan has done so far."""

    def __init__(self) -> None:
        self.has_updated = False
        self.unfilled: list[tuple[_C.TensorBase, float]] = []


class Tracer:
    """Between `__enter__` and `__exit__`, this thread's ops are recorded and not run."""

    def __init__(
        self, config: GraphConfig, paths: dict[int, str], scale: Callable[[], float] | None
    ) -> None:
        self.numbers, self.progress = Numbers(), Progress()
        self.has_run_backward = False
        self._config, self._paths = config, paths
        self.loss_scale: Any = 1.0 if scale is None else Varying(self.numbers, scale)
        self.capture = _C.Capture()

    def __enter__(self) -> Tracer:
        _tracing.state.tracer = self
        return self

    def __exit__(self, *exception: object) -> None:
        _tracing.state.tracer = None
        self.capture.stop()

    def first_update(self) -> Varying:
        progress = self.progress
        return Varying(self.numbers, lambda: not progress.has_updated)

    @contextmanager
    def scope(self, path: str) -> Iterator[None]:
        """Names the tensors that are made inside."""
        outer = self.capture.set_scope(path)
        try:
            yield
        finally:
            self.capture.set_scope(outer)

    def call_module(self, module: Module, call: Callable[[], Any]) -> Any:
        settings = self._config._modules.get(module)
        is_checkpoint = settings is not None and settings.activation_checkpointing
        with self.scope(self._paths.get(id(module), type(module).__name__)):
            if not (is_checkpoint and self._config.training):
                return call()
            self.capture.enter_checkpoint()
            try:
                return call()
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


def _filled_like(root: Tensor, value: Any) -> Tensor:
    if root.is_local:
        seed = _C.empty(root.shape, root.dtype)
    else:
        sbps = [broadcast if sbp == partial_sum else sbp for sbp in root.sbp]
        seed = _C.empty(root.shape, root.dtype, root.placement, sbps)
    _C.fill_(seed, value)
    return seed
