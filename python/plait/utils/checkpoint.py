"""Activation checkpointing: the backward pass computes a function's activations again."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

from plait import _C
from plait._core import tracing, undo_log
from plait._core.global_mode import current_global_mode, global_mode
from plait._core.pytree import tree_map
from plait._tensor import Tensor
from plait.nn.modules.containers import Sequential

__all__ = ["checkpoint", "checkpoint_sequential"]

_Result = TypeVar("_Result")
_Contexts: TypeAlias = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


def _no_contexts() -> _Contexts:
    return contextlib.nullcontext(), contextlib.nullcontext()


class _Place:
    """Takes the place of a tensor among the arguments, which an outer checkpoint may drop."""

    def __init__(self, number: int, tensor: Tensor) -> None:
        self.number, self.attributes = number, dict(vars(tensor))


def _foreign_generators() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    """How to get and set the states of Python's and NumPy's, which may choose a function's path."""
    python, numpy = (random.getstate, random.setstate), sys.modules.get("numpy.random")
    if numpy is None:
        return [python]
    return [python, (lambda: _comparable(numpy.get_state(legacy=False)), numpy.set_state)]


def _comparable(state: Any) -> Any:
    return tree_map(lambda value: value.tolist() if hasattr(value, "tolist") else value, state)


class _SecondRun:
    """What Python knows of a call: its arguments, and the state that it ran under."""

    def __init__(
        self, function: Callable[..., Any], arguments: Any, context: AbstractContextManager[Any]
    ) -> None:
        self._function, self._arguments, self._context = function, arguments, context
        self._global_mode = current_global_mode()
        self.replaced = undo_log.UndoLog()
        self._states = [(get, put, get()) for get, put in _foreign_generators()]

    def end_first_run(self) -> None:
        """Leaves alone the generators that the function does not draw from."""
        self._states = [(get, put, state) for get, put, state in self._states if get() != state]

    @contextlib.contextmanager
    def _generators_as_before(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            # plait's draws are replayed, but the function may also seed the generator.
            own, spare = _C.default_generator(), _C.Generator()
            spare._set_state(own._state())
            own._swap(spare)
            undo.callback(own._swap, spare)
            for get, put, state in self._states:
                undo.callback(put, get())
                put(state)
            yield

    def __call__(self, inputs: list[Tensor]) -> None:
        def put_back(value: Any) -> Any:
            if not isinstance(value, _Place):
                return value
            vars(inputs[value.number]).update(value.attributes)
            return inputs[value.number]

        args, kwargs = tree_map(put_back, self._arguments)
        mode = global_mode(*self._global_mode)
        with self._generators_as_before(), self.replaced.rewound(), mode, self._context:
            self._function(*args, **kwargs)


def _without_tensors(arguments: Any) -> tuple[Any, list[Tensor]]:
    """A copy of the containers, which the caller may change later, and the tensors, each once."""
    places: dict[Tensor, _Place] = {}

    def take_out(value: Any) -> Any:
        # A Parameter, or another subclass, is passed on as it is.
        if type(value) is not Tensor:
            return value
        return places.setdefault(value, _Place(len(places), value))

    return tree_map(take_out, arguments), list(places)


def checkpoint(
    function: Callable[..., _Result],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], _Contexts] = _no_contexts,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> _Result:
    """`function(*args, **kwargs)`, whose activations the backward pass computes again.

    The second run has the random draws and the autocast of the first, and the tensors and buffers
    that the function changes, such as batch-norm statistics, change once. `context_fn` gives a
    context manager for each of the two runs. The other options are PyTorch's, and change nothing.

    In eager mode the draws of Python's and NumPy's global generators repeat too, and other Python
    code, such as forward hooks, runs twice. A tensor that the function writes to is copied for the
    second run. The backward pass raises if a tensor that the function read has changed since, or if
    the second run saves other tensors than the first, as after `eval()`.
    """
    if not callable(function):
        raise TypeError(f"checkpoint: expected a function, not {type(function).__name__}")
    if determinism_check not in ("default", "none"):
        raise ValueError(
            f'checkpoint: determinism_check is "default" or "none", not {determinism_check!r}'
        )
    first_context, second_context = context_fn()
    if (tracer := tracing.state.tracer) is not None:
        with tracer.checkpoint(), first_context:
            return function(*args, **kwargs)
    if not _C.is_grad_enabled():
        with first_context:
            return function(*args, **kwargs)

    arguments, inputs = _without_tensors((args, kwargs))
    second_run = _SecondRun(function, arguments, second_context)

    def first_run() -> _Result:
        with second_run.replaced.recording(), first_context:
            return function(*args, **kwargs)

    result: _Result = _C.checkpoint(inputs, first_run, second_run)
    second_run.end_first_run()
    return result


def _in_turn(functions: list[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def checkpoint_sequential(
    functions: Sequential | Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Calls `functions` in turn, in `segments` equal runs, and checkpoints each but the last."""
    listed: list[Callable[[Any], Any]] = list(functions)
    if not 1 <= segments <= len(listed):
        raise ValueError(
            f"checkpoint_sequential: {len(listed)} functions do not form {segments} segments"
        )
    size = len(listed) // segments
    last = size * (segments - 1)
    for start in range(0, last, size):
        input = checkpoint(_in_turn, listed[start : start + size], input)
    return _in_turn(listed[last:], input)
