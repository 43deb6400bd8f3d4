"""Traces a graph for one signature of its inputs, and compiles it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from plait import _C
from plait._ops.assembly import cat
from plait._tensor import Tensor
from plait.amp import GradScaler
from plait.autograd import no_grad, set_grad_enabled
from plait.nn.graph import _arguments, _members, _micro_batches
from plait.nn.graph._family import Family, KeptUpdate
from plait.nn.graph._parts import Parts
from plait.nn.graph._plan import Plan
from plait.nn.graph._tracer import Tracer
from plait.nn.graph._update import Update, trace_update
from plait.nn.utils import _total_norm
from plait.sbp import broadcast


def _split_for_zero(parts: Parts) -> None:
    for parameter in parts.trained():
        is_large = parameter.ndim > 0 and parameter.numel() >= parts.config.zero_min_size
        if parameter.is_local or not is_large or id(parameter) in parts.unsplit:
            continue
        sizes = parameter.placement.ranks.shape
        if axes := [axis for axis, sbp in enumerate(parameter.sbp) if sbp == broadcast]:
            parts.split_for_zero(parameter, next((i for i in axes if sizes[i] > 1), axes[0]))


@contextmanager
def _gathered(parts: Parts) -> Iterator[None]:
    """Below stage 3, the model sees its parameters as they were, gathered once."""
    gathers = parts.config.zero_stage < 3 and parts.unsplit
    shards = [(p, p.detach()) for p in parts.trained() if gathers and id(p) in parts.unsplit]
    for parameter, shard in shards:
        parameter._set_data(shard.to_global(sbp=parts.unsplit[id(parameter)]))
    versions = [parameter._version for parameter, _ in shards]
    yield
    for (parameter, shard), version in zip(shards, versions, strict=True):
        if parameter._version != version:
            shard.copy_(parameter)
        parameter._set_data(shard)


class Compiler:
    """Makes one plan."""

    def __init__(self, parts: Parts, family: Family) -> None:
        self._parts, self._family = parts, family
        self._inherited = family.inherited_by(parts)
        self._weights, self._others = family.weights_of(parts, self._inherited)
        self._names = dict(zip(map(id, self._weights.values()), self._weights, strict=True))
        self._trained = parts.trained()
        is_dynamic = parts.config.training and isinstance(parts.scaler, GradScaler)
        self._scaler: Any = parts.scaler if is_dynamic else None
        self._updates: list[Update] = []
        self._state: dict[str, Tensor] = {}
        self._starts: dict[str, float] = {}
        self._keeps: KeptUpdate | None = None
        self._is_repeated = False

    def compile(
        self, build: Callable[..., Any], arguments: Any, chunk: _C.Chunk, is_first: bool
    ) -> Plan:
        """The first plan of a family's base gives the others its constants."""
        parts, family = self._parts, self._family
        if parts.config.zero_stage:
            with no_grad():
                _split_for_zero(parts)
        watched = [parts.members()]
        with watched[0].replaced(self._others):
            self._members = parts.members() if self._others else watched[0]
            tracer, returned = self._trace(build, arguments)
        if self._others:
            parts.last_members = watched[0]
            watched.append(family.base.members())

        passes = _C.Passes()
        for name in parts.config.disabled_passes - {"bucket_gradients"}:
            setattr(passes, name, False)
        constants = {} if is_first else family.constants
        inherited = self._inherited
        named = self._weights | inherited | self._state
        attributes = {
            name: tensor
            for name, tensor in watched[0].attributes().items()
            if tracer.capture.has_met(tensor) and id(tensor) not in self._names
        }
        others = {name: x for name, x in (attributes | constants).items() if name not in named}
        numbers = tracer.numbers
        family.trace_size = tracer.capture.size()
        executor = _C.Executor(
            tracer.capture, passes, named | others, self._starts, len(numbers.formulas), chunk
        )

        if is_first:
            captured = [name for name in executor.plan.variable_names if name not in named]
            constants = family.constants = executor.variables(captured)
        if not self._is_repeated:
            trained = self._trained
            numbers.watch(lambda: [parameter.requires_grad for parameter in trained])
            for update in self._updates:
                update.adopt_state([self._state[name] for name in update.tensors.values])
            family.update = self._keeps or family.update
        weights = list(self._weights | inherited)
        outline = _arguments.outline_of(arguments)
        plan = Plan(
            executor,
            numbers,
            self._updates,
            self._scaler,
            watched,
            outline,
            returned,
            weights,
            constants,
        )
        plan.describe = self._describer()
        return plan

    def _describer(self) -> Callable[[], dict[str, Any]]:
        parts, names = self._parts, self._names
        zero = {
            names[id(p)]: [a == b for a, b in zip(p.sbp, before, strict=False)].index(False)
            for p in (parts.trained() if parts.unsplit else [])
            if p.is_global and (before := parts.unsplit.get(id(p), p.sbp)) != p.sbp
        }
        return lambda: {
            "training": parts.training_outline(names),
            "zero": zero,
            "frozen": [names[id(p)] for p in parts.trained() if not p.requires_grad],
        }

    def _trace(self, build: Callable[..., Any], arguments: Any) -> tuple[Tracer, Any]:
        parts, kept = self._parts, self._family.update
        if kept is not None and not (
            kept.fits[0] == parts.optimizers
            and kept.record.is_current()
            and kept.numbers.still_hold()
        ):
            kept = None
        # State follows a parameter that has moved; that is not to be traced.
        with no_grad():
            for optimizer in parts.optimizers if kept is None else []:
                for parameter in list(optimizer.state):
                    optimizer._state_of(parameter)
        with Tracer(parts, self._members.paths) as tracer, no_grad():
            tracer.capture.reserve(*self._family.trace_size)
            tracer.capture.name_variables(self._weights)
            returned = self._trace_batches(tracer, build, arguments)
            if parts.config.training:
                self._trace_update(tracer, kept)
        return tracer, returned

    def _trace_build(self, tracer: Tracer, call: Callable[[], Any]) -> Any:
        snapshot = self._members.snapshot()
        tracer.is_in_build = True
        try:
            returned = call()
        finally:
            tracer.is_in_build = False
            replaced = self._members.put_back(tracer.capture, snapshot)
        tracer.check_no_write_is_lost()
        with no_grad():
            results = [x.detach() for x in _arguments.tensors_in(returned)]
            if replaced := tracer.put_back_data() + replaced:
                results = [x.clone() for x in results]
                _members.write_back(replaced)
        return _arguments.with_leaves(returned, iter(results))

    def _trace_batches(self, tracer: Tracer, build: Callable[..., Any], arguments: Any) -> Any:
        """Returns what `build` did, with marks in place of the tensors."""
        parts = self._parts
        capture, config = tracer.capture, parts.config
        inputs = [capture.add_input(x) for x in _arguments.tensors_in(arguments)]
        first, *others = _micro_batches.cut(capture, inputs, config.micro_batches)
        versions = [x._version for x in first]
        for parameter in self._trained:
            splits = config.zero_stage >= 2 and id(parameter) in parts.unsplit
            sbps = parameter.sbp if splits else None
            capture.collect_gradient(parameter, self._names[id(parameter)], sbps, bool(others))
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

        for pieces in zip(*batches, strict=True):
            capture.add_output(_micro_batches.joined(capture, pieces))
        for index, version in enumerate(versions):
            if others and first[index]._version != version:
                inputs[index].copy_(cat([batch[index] for batch in (first, *others)]))
        return _arguments.with_leaves(returned, itertools.repeat(_arguments.Result()))

    def _trace_update(self, tracer: Tracer, kept: KeptUpdate | None) -> None:
        parts, capture, numbers = self._parts, tracer.capture, tracer.numbers
        capture.return_gradients()
        trained = self._trained
        with tracer.scope("gradients"):
            if "bucket_gradients" not in parts.config.disabled_passes:
                _C.settle_grads(trained)
            found = {id(p): grad for p in trained if (grad := p.grad) is not None}
            if not (grads := list(found.values())):
                raise RuntimeError("the loss does not depend on any parameter of the optimizer")
            if self._scaler is not None:
                capture.add_output(_total_norm(grads, 2))
        capture.set_phase(_C.Phase.update)

        fits = list(parts.optimizers), parts.scaler, list(found), len(numbers.formulas)
        if kept is not None and kept.fits == fits and capture.repeat_update(kept.record, grads):
            capture.name_other_variables(kept.state)  # That of parameters which get no gradient.
            numbers.take_over(kept.numbers)
            self._updates, self._state, self._starts = kept.updates, kept.state, kept.starts
            self._is_repeated = True
            return
        record = capture.begin_update(grads)
        with tracer.scope("optimizer"):
            if parts.scaler is not None:
                for grad in grads:
                    grad.div_(tracer.loss_scale)
            for number, each in enumerate(parts.optimizers):
                self._updates.append(trace_update(tracer, each, number, self._names, self._state))
        starts = {id(tensor): start for tensor, start in tracer.progress.unfilled}
        self._starts = {name: starts[id(x)] for name, x in self._state.items() if id(x) in starts}
        if capture.end_update(record):
            self._keeps = KeptUpdate(
                record, fits, numbers, self._updates, self._state, self._starts
            )
