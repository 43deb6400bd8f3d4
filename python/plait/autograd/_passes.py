"""The backward pass that is in progress on this thread, for work that has to follow it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class BackwardPass:
    """A call of `backward` or `grad`, with those that its hooks and Functions make in turn."""

    def __init__(self, fills_every_leaf: bool) -> None:
        self.fills_every_leaf = fills_every_leaf
        self.is_nested = False
        self._ends: list[Callable[[bool], None]] = []

    def at_end(self, callback: Callable[[bool], None]) -> None:
        """Calls `callback` when the outermost call ends, with whether that succeeded."""
        self._ends.append(callback)

    def _run(self, function: Callable[..., _Result], args: tuple[Any, ...]) -> _Result:
        try:
            result = function(*args)
            while self._ends:
                self._ends.pop(0)(True)
            return result
        finally:
            # Some are left only after an error, which is the one to report.
            while self._ends:
                with contextlib.suppress(Exception):
                    self._ends.pop(0)(False)


class _State(threading.local):
    current: BackwardPass | None = None


state = _State()


def run(fills_every_leaf: bool, function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls `function` as a backward pass, or as a part of the one that is in progress."""
    if (outer := state.current) is not None:
        was_nested, outer.is_nested = outer.is_nested, True
        try:
            return function(*args)
        finally:
            outer.is_nested = was_nested
    state.current = BackwardPass(fills_every_leaf)
    try:
        return state.current._run(function, args)
    finally:
        state.current = None
