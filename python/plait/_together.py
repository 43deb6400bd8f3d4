"""Steps that all ranks take, and that fail on all of them alike if they fail on one."""

from __future__ import annotations

import builtins
import json
from collections.abc import Callable
from typing import Any, TypeVar

from plait import _C
from plait.comm._bytes import receive_bytes, send_bytes

_T = TypeVar("_T")
_SAVING = "save or load"


class CheckpointError(ValueError, RuntimeError):
    """A checkpoint is damaged, or does not fit what it is to be loaded into."""

    __module__ = "plait.checkpoint"


def _send(op: str, value: Any, peer: int) -> None:
    send_bytes(op, json.dumps(value).encode(), peer)


def _receive(op: str, peer: int) -> Any:
    return json.loads(receive_bytes(op, peer))


def gather(value: Any, op: str = _SAVING) -> list[Any]:
    """Every rank's JSON value on rank 0, and nothing on the others."""
    if _C.is_dry_run():
        return [json.loads(json.dumps(value))] * _C.world_size()
    if _C.rank() != 0:
        _send(op, value, 0)
        return []
    others = [_receive(op, peer) for peer in range(1, _C.world_size())]
    return [json.loads(json.dumps(value)), *others]


def scatter(values: list[Any], root: int = 0, op: str = _SAVING) -> Any:
    """This rank's entry of the root's list of JSON values."""
    if _C.is_dry_run():
        return values[0]
    if _C.rank() != root:
        return _receive(op, root)
    for peer, value in enumerate(values):
        if peer != root:
            _send(op, value, peer)
    return values[root]


def share(value: Any, root: int = 0, op: str = _SAVING) -> Any:
    """The root's JSON value."""
    return scatter([value] * _C.world_size(), root, op)


def _describe(error: Exception) -> list[Any]:
    """The name of a type that every rank has, and the arguments that make the error again."""
    if isinstance(error, OSError) and error.errno:
        path = None if error.filename is None else str(error.filename)
        return ["OSError", error.errno, error.strerror, path]
    if isinstance(error, CheckpointError):
        return ["CheckpointError", str(error)]
    for kind in (AssertionError, MemoryError, TypeError, ValueError, RuntimeError):
        if isinstance(error, kind):
            return [kind.__name__, str(error)]
    return ["RuntimeError", f"{type(error).__name__}: {error}"]


def on_all(step: Callable[[], _T]) -> _T:
    """Runs `step`. If it raises on any rank, all ranks raise what the first such rank did."""
    failure = None
    try:
        result = step()
    except (_C.PeerError, _C.ConsistencyError):
        raise
    except Exception as error:
        failure = error
    failures = gather(None if failure is None else _describe(failure))
    first = share(next(filter(None, failures), None))
    if first is None:
        return result
    name, *arguments = first
    kind = CheckpointError if name == "CheckpointError" else getattr(builtins, name)
    shared = kind(*arguments)
    if failure is not None and (type(failure), str(failure)) == (type(shared), str(shared)):
        raise failure
    raise shared from failure


def on_one(step: Callable[[], _T], rank: int = 0) -> _T | None:
    """Runs `step` on one rank, while the others wait to hear whether it raised."""
    return on_all(lambda: step() if _C.rank() == rank or _C.is_dry_run() else None)
