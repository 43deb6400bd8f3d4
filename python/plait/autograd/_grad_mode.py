"""Scopes that turn the recording of gradients on or off, for this thread."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from plait import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_grad_enabled() -> bool:
    """Whether ops are being recorded for a backward pass."""
    return _C.is_grad_enabled()


def _resumed_in_mode(generator: Generator[Any, Any, Any], mode: bool) -> Generator[Any, Any, Any]:
    """The mode holds while the generator runs, and not while it is suspended."""
    resume: Callable[[Any], Any] = generator.send
    value = None
    while True:
        try:
            with _GradMode(mode):
                item = resume(value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = generator.send, (yield item)
        except BaseException as error:
            resume, value = generator.throw, error


class _GradMode:
    """A `with` block or a decorator."""

    def __init__(self, mode: bool) -> None:
        self._mode = bool(mode)
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(_C.is_grad_enabled())
        _C.set_grad_enabled(self._mode)

    def __exit__(self, *exception: object) -> None:
        _C.set_grad_enabled(self._outer.pop())

    def __call__(self, function: _Function) -> _Function:
        mode, is_generator = self._mode, inspect.isgeneratorfunction(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(mode):
                result = function(*args, **kwargs)
            return _resumed_in_mode(result, mode) if is_generator else result

        return cast(_Function, call)


class _FixedGradMode(_GradMode):
    """Also decorates without brackets, as in `@no_grad`."""

    def __new__(cls, function: Any = None) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_FixedGradMode):
    """Records no gradients."""

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_FixedGradMode):
    """Records gradients, also within `no_grad`."""

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_FixedGradMode):
    """Records no gradients if `mode` is true."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_GradMode):
    """Sets the mode at once. As a `with` block or a decorator, it is put back afterwards."""

    def __init__(self, mode: bool) -> None:
        super().__init__(mode)
        self._before = _C.is_grad_enabled()
        _C.set_grad_enabled(self._mode)

    def __enter__(self) -> None:
        _C.set_grad_enabled(self._before)
        super().__enter__()

    def __call__(self, function: _Function) -> _Function:
        _C.set_grad_enabled(self._before)
        return super().__call__(function)
