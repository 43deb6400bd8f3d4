"""Traces a graph for one signature of its inputs, compiles it, and runs it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plait import _C
from plait._ops.assembly import cat
from plait._tensor import Tensor
from plait.amp import GradScaler, StaticGradScaler
from plait.autograd import no_grad, set_grad_enabled
from plait.nn.graph import _arguments, _members, _micro_batches
from plait.nn.graph._config import GraphConfig
from plait.nn.graph._tracer import Tracer
from plait.nn.graph._update import TracedUpdate
from plait.nn.modules.module import Module
from plait.nn.utils import _total_norm
from plait.optim.optimizer import Optimizer
from plait.sbp import broadcast, split

_Sbps = tuple[_C.sbp, ...]


@dataclasses.dataclass
class Parts:
    """What a graph is made of, apart from its `build`."""

    config: GraphConfig = dataclasses.field(default_factory=GraphConfig)
    modules: dict[str, Module] = dataclasses.field(default_factory=dict)
    optimizers: list[Optimizer] = dataclasses.field(default_factory=list)
    scaler: GradScaler | StaticGradScaler | None = None
    unsplit: dict[int, _Sbps] = dataclasses.field(default_factory=dict)
    """The SBPs that ZeRO has replaced, by the parameter's id."""

    def trained(self) -> list[Tensor]:
        every = (p for optimizer in self.optimizers for p in optimizer._parameters())
        return list({id(p): p for p in every}.values())

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        """A tied tensor comes once. A trained one that is in no module is numbered."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.modules.items():
            for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
                found.setdefault(id(tensor), (name, tensor))
        for number, tensor in enumerate(self.trained()):
            found.setdefault(id(tensor), (f"parameter.{number}", tensor))
        return list(found.values())


class _Result:
    """Marks the place of a tensor in what `build` returned."""


def _split_for_zero(parts: Parts) -> None:
    for parameter in parts.trained():
        is_large = parameter.ndim > 0 and parameter.numel() >= parts.config.zero_min_size
        if parameter.is_local or not is_large or id(parameter) in parts.unsplit:
            continue
        sbps = list(parameter.sbp)
        sizes = parameter.placement.ranks.shape
        axes = [axis for axis, sbp in enumerate(sbps) if sbp == broadcast]
        if not axes:
            continue
        parts.unsplit[id(parameter)] = parameter.sbp
        sbps[next((axis for axis in axes if sizes[axis] > 1), axes[0])] = split(0)
        grad, parameter.grad = parameter.grad, None
        parameter._set_data(parameter.to_global(sbp=sbps))
        parameter.grad = grad


@contextmanager
def _gathered(parts: Parts) -> Iterator[None]:
    """Below stage 3, the model sees its parameters as they were, gathered once."""
    gathers = parts.config.zero_stage < 3
    shards = [(p, p.detach()) for p in parts.trained() if gathers and id(p) in parts.unsplit]
    for parameter, shard in shards:
        parameter._set_data(shard.to_global(sbp=parts.unsplit[id(parameter)]))
    versions = [parameter._version for parameter, _ in shards]
    yield
    for (parameter, shard), version in zip(shards, versions, strict=True):
        if parameter._version != version:
            shard.copy_(parameter)
        parameter._set_data(shard)


class Plan:
    """One compiled form of a graph."""

    def __init__(self, parts: Parts, build: Callable[..., Any], args: Any, kwargs: Any) -> None:
        config, scaler = parts.config, parts.scaler
        with no_grad():
            if config.zero_stage:
                _split_for_zero(parts)
            # State follows a parameter that has moved; that is not to be traced.
            for optimizer in parts.optimizers:
                for parameter in list(optimizer.state):
                    optimizer._state_of(parameter)

        paths = {
            id(module): path
            for prefix, top in reversed(parts.modules.items())
            for path, module in top.named_modules(prefix=prefix)
        }
        self._scaler = scaler if config.training and isinstance(scaler, GradScaler) else None
        self._updates: list[TracedUpdate] = []
        self._members = _members.Members(parts.modules.values())
        with Tracer(config, paths, scaler.get_scale if scaler else None) as tracer, no_grad():
            names = {}
            for name, tensor in parts.named_tensors():
                tracer.capture.name_variable(tensor, name)
                names[id(tensor)] = name
            self._trace_batches(tracer, parts, names, build, (args, kwargs))
            if config.training:
                self._trace_update(tracer, parts, names)

        passes = _C.Passes()
        for name in config.disabled_passes - {"bucket_gradients"}:
            setattr(passes, name, False)
        self.executor = _C.Executor(tracer.capture, passes)
        self._numbers, self._progress = tracer.numbers, tracer.progress
        trained = parts.trained()
        self._numbers.assume(lambda: [parameter.requires_grad for parameter in trained])
        for update in self._updates:
            update.adopt_state()

    def _trace_build(self, tracer: Tracer, call: Callable[[], Any]) -> Any:
        tracer.is_in_build = True
        try:
            returned = call()
        finally:
            tracer.is_in_build = False
            replaced = self._members.put_back(tracer.capture)
        tracer.check_no_write_is_lost()
        with no_grad():
            results = [x.detach() for x in _arguments.tensors_in(returned)]
            if replaced := tracer.put_back_data() + replaced:
                results = [x.clone() for x in results]
                _members.write_back(replaced)
        return _arguments.with_leaves(returned, iter(results))

    def _trace_batches(
        self,
        tracer: Tracer,
        parts: Parts,
        names: dict[int, str],
        build: Callable[..., Any],
        arguments: Any,
    ) -> None:
        capture, config = tracer.capture, parts.config
        inputs = [capture.add_input(x) for x in _arguments.tensors_in(arguments)]
        first, *others = _micro_batches.cut(capture, inputs, config.micro_batches)
        versions = [x._version for x in first]
        for parameter in parts.trained():
            splits = config.zero_stage >= 2 and id(parameter) in parts.unsplit
            sbps = parameter.sbp if splits else None
            capture.collect_gradient(parameter, names[id(parameter)], sbps, bool(others))
        if config.narrow_dtype is not None:
            capture.set_narrow_dtype(config.narrow_dtype)

        with _gathered(parts):
            capture.set_phase(_C.Phase.forward)
            args, kwargs = _arguments.with_leaves(arguments, iter(first))
            with set_grad_enabled(config.training):
                returned = self._trace_build(tracer, lambda: build(*args, **kwargs))
            if config.training and not tracer.has_run_backward:
                raise RuntimeError("the graph has an optimizer, so its build must call backward()")
            results = _arguments.tensors_in(returned)
            results = [x.float() if x.dtype is config.narrow_dtype else x for x in results]
            batches = [results, *(capture.repeat(first, other, results) for other in others)]
            capture.set_phase(_C.Phase.epilogue)

        self._returned = _arguments.with_leaves(returned, itertools.repeat(_Result()))
        for pieces in zip(*batches, strict=True):
            capture.add_output(_micro_batches.joined(capture, pieces))
        for index, version in enumerate(versions):
            if others and first[index]._version != version:
                inputs[index].copy_(cat([batch[index] for batch in (first, *others)]))

    def _trace_update(self, tracer: Tracer, parts: Parts, names: dict[int, str]) -> None:
        tracer.capture.return_gradients()
        trained = parts.trained()
        with tracer.scope("gradients"):
            if "bucket_gradients" not in parts.config.disabled_passes:
                _C.settle_grads(trained)
            grads = [p.grad for p in trained if p.grad is not None]
            if not grads:
                raise RuntimeError("the loss does not depend on any parameter of the optimizer")
            if self._scaler is not None:
                tracer.capture.add_output(_total_norm(grads, 2))
        tracer.capture.set_phase(_C.Phase.update)
        with tracer.scope("optimizer"):
            if parts.scaler is not None:
                for grad in grads:
                    grad.div_(tracer.loss_scale)
            self._updates = [TracedUpdate(tracer, each, names) for each in parts.optimizers]

    def is_current(self) -> bool:
        """Whether the variables, the modules and the optimizers are still as they were traced."""
        return (
            self.executor.is_current()
            and self._members.are_unchanged()
            and self._numbers.still_hold()
        )

    def run(self, inputs: list[Tensor]) -> Any:
        while self._progress.unfilled:
            _C.fill_(*self._progress.unfilled.pop())
        overflowed = False

        def gradients_are_finite(outputs: list[Tensor]) -> bool:
            nonlocal overflowed
            overflowed = not math.isfinite(outputs[-1].item())
            return not overflowed

        gate = gradients_are_finite if self._scaler else None
        outputs = self.executor.run(inputs, self._numbers.values(), gate)
        if self._scaler is not None:
            self._scaler._update(overflowed)
        if not overflowed:
            self._progress.has_updated = True
            for update in self._updates:
                update.count_step()
        return _arguments.with_leaves(self._returned, iter(outputs), _Result)
