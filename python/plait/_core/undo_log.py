"""Taking changes back: those of a failed load, and of a checkpointed function's second run."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Access(NamedTuple):
    """How to read and to write a place, given its owner and its name."""

    get: Callable[[Any, str], Any]
    set: Callable[[Any, str, Any], None]


class _Earlier(NamedTuple):
    owner: weakref.ref[Any]
    name: str
    access: Access
    value: Any


class UndoLog:
    """What some places held before their first change. It keeps no owner alive."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], _Earlier] = {}

    def add(self, owner: Any, name: str, access: Access) -> None:
        """Takes the present value, unless it has an earlier one."""
        known = self._entries.get((id(owner), name))
        if known is None or known.owner() is not owner:
            earlier = _Earlier(weakref.ref(owner), name, access, access.get(owner, name))
            self._entries[id(owner), name] = earlier

    def _living(self) -> Iterator[tuple[Any, _Earlier]]:
        owners = ((entry.owner(), entry) for entry in self._entries.values())
        return ((owner, entry) for owner, entry in owners if owner is not None)

    def _restore(self) -> None:
        for owner, entry in self._living():
            entry.access.set(owner, entry.name, entry.value)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Notes the changes of a first run, as the runs around it do too."""
        with _writing_to((*_state.logs, self)):
            yield
        self._entries = {(id(owner), entry.name): entry for owner, entry in self._living()}

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A second run starts from what the first did, and leaves no change."""
        present = UndoLog()
        for owner, entry in self._living():
            present.add(owner, entry.name, entry.access)
        self._restore()
        try:
            with _writing_to((present,)):
                yield
        finally:
            present._restore()


class _State(threading.local):
    logs: tuple[UndoLog, ...] = ()


_state = _State()


@contextlib.contextmanager
def _writing_to(logs: tuple[UndoLog, ...]) -> Iterator[None]:
    outer, _state.logs = _state.logs, logs
    try:
        yield
    finally:
        _state.logs = outer


def note(owner: Any, name: str, access: Access) -> None:
    """Comes before the place is given another value."""
    for log in _state.logs:
        log.add(owner, name, access)


@contextlib.contextmanager
def undone_on_failure(undos: Sequence[Callable[[], object]]) -> Iterator[None]:
    """Runs what is in `undos` by then, if the block raises."""
    try:
        yield
    except BaseException:
        for undo in undos:
            with contextlib.suppress(Exception):  # An object may refuse every state.
                undo()
        raise
