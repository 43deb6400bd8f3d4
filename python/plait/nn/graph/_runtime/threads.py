"""How other threads, and a fork, wait for a trace, which changes live tensors while it runs."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable

from plait import _C
from plait._core import tracing

_PATIENCE_SECONDS = 30
_PATIENCE_IN_THREADING_SECONDS = 3
_POLL_SECONDS = 0.02


class Running:
    """A trace, as other threads see it."""

    def __init__(self, name: str) -> None:
        self.name, self.thread = name, threading.get_ident()
        self.count_steps: Callable[[], int] = lambda: 0
        self._steps, self._since = -1, 0.0
        self._is_over = threading.Event()

    def __enter__(self) -> Running:
        with _starting:
            _running.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _running.remove(self)
        self._is_over.set()

    def is_stalled(self) -> bool:
        """A `build` that has made no op for so long is taken to be waiting for another thread.

        That is likely if it is in a join, an event or a queue, and not if it may be reading a file.
        """
        if (steps := self.count_steps()) != self._steps:
            self._steps, self._since = steps, time.monotonic()
        frame = sys._current_frames().get(self.thread)
        is_waiting = frame is None or frame.f_globals is vars(threading)
        patience = _PATIENCE_IN_THREADING_SECONDS if is_waiting else _PATIENCE_SECONDS
        return time.monotonic() - self._since > patience

    def wait(self) -> None:
        """For a thread that is about to use a tensor which the trace has."""
        while not self._is_over.wait(_POLL_SECONDS):
            if self.is_stalled():
                raise RuntimeError(self.why_not("use a tensor of that graph"))

    def why_not(self, action: str) -> str:
        return (
            f"the build of {self.name} seems to wait for another thread, which cannot {action} "
            f"meanwhile, at {_C.user_line()}; do that work in build itself, or before the call"
        )


_running: list[Running] = tracing.running
_starting = threading.RLock()


def stalled_trace() -> Running | None:
    others = [each for each in _running if each.thread != threading.get_ident()]
    return next((each for each in others if each.is_stalled()), None)


def _before_fork() -> None:
    """The child would keep the tensors as the trace has them, with no thread to put them back."""
    _starting.acquire()
    while any(each.thread != threading.get_ident() for each in _running) and not stalled_trace():
        time.sleep(_POLL_SECONDS)


os.register_at_fork(
    before=_before_fork, after_in_parent=_starting.release, after_in_child=_starting.release
)
