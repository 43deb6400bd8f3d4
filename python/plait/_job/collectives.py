"""Collectives on JSON values, and steps that raise on all ranks alike if they raise on one."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from plait import _C
from plait._job.errors import ErrorRecord

_T = TypeVar("_T")
_SAVING = "save or load"


def _send(op: str, value: Any, peer: int) -> None:
    _C.send_text(op, _C.rank(), peer, json.dumps(value))


def _receive(op: str, peer: int) -> Any:
    return json.loads(_C.send_text(op, peer, _C.rank(), ""))


def gather(value: Any, op: str = _SAVING, ranks: Sequence[int] = ()) -> list[Any]:
    """The JSON values of `ranks`, or of all, on the first of them; nothing on the others."""
    ranks = ranks or range(_C.world_size())
    if _C.is_dry_run():
        return [json.loads(json.dumps(value))] * len(ranks)
    if _C.rank() != ranks[0]:
        _send(op, value, ranks[0])
        return []
    return [json.loads(json.dumps(value)), *(_receive(op, peer) for peer in ranks[1:])]


def scatter(values: list[Any], root: int = 0, op: str = _SAVING, ranks: Sequence[int] = ()) -> Any:
    """This rank's entry of the root's list of JSON values, which is indexed by rank."""
    if _C.is_dry_run():
        return values[0]
    if _C.rank() != root:
        return _receive(op, root)
    for peer in ranks or range(len(values)):
        if peer != root:
            _send(op, values[peer], peer)
    return values[root]


def broadcast(value: Any, root: int = 0, op: str = _SAVING, ranks: Sequence[int] = ()) -> Any:
    """The root's JSON value."""
    return scatter([value] * _C.world_size(), root, op, ranks)


def _first_failure(failures: list[Any]) -> list[Any] | None:
    """Its position, its record, and whether all ranks have met an error of that type."""
    for position, failure in enumerate(failures):
        if failure is not None:
            return [position, failure, all(each and each[0] == failure[0] for each in failures)]
    return None


def raise_any(failure: Exception | None, op: str = _SAVING, ranks: Sequence[int] = ()) -> None:
    """If any of `ranks`, or of all, has met a `failure`, they all raise that of the first."""
    ranks = ranks or range(_C.world_size())
    own = None if failure is None else ErrorRecord.of(failure)
    first = broadcast(_first_failure(gather(own, op, ranks)), ranks[0], op, ranks)
    if first is None:
        return
    position, fields, is_on_all = first
    record = ErrorRecord(*fields)
    shared = record.error()
    if failure is not None:
        # An error of a type that cannot be made again is still the same on all if all have one.
        is_remade = type(failure) is type(shared)
        if own == record if is_remade else is_on_all:
            raise failure
    shared.add_note(f"Rank {ranks[position]} met this error.")
    raise shared from failure


def raise_known(failure: Exception | None, op: str, ranks: Sequence[int] = ()) -> NoReturn:
    """As `raise_any`, once a handshake has shown that some rank has a failure."""
    raise_any(failure, op, ranks)
    raise AssertionError(f"{op}: no rank has the error that one announced")


def on_all(step: Callable[[], _T], op: str = _SAVING) -> _T:
    """Runs `step`. If it raises on any rank, all ranks raise what the first such rank did."""
    try:
        result = step()
    except (_C.PeerError, _C.ConsistencyError):
        raise
    except Exception as error:
        raise_known(error, op)
    raise_any(None, op)
    return result


def on_one(step: Callable[[], _T], rank: int = 0) -> _T | None:
    """Runs `step` on one rank, while the others wait to hear whether it raised."""
    return on_all(lambda: step() if _C.rank() == rank or _C.is_dry_run() else None)


def compare(op: str, value: Any, find_difference: Callable[[list[Any]], str | None]) -> None:
    """Rank 0 looks at every rank's JSON value, and what it finds is a ConsistencyError on all."""
    values = gather(value, op)
    difference = broadcast(find_difference(values) if values else None, op=op)
    if difference is not None:
        raise _C.ConsistencyError(f"{op}: {difference}")


def first_difference(lists: list[list[str]]) -> str | None:
    """Where the ranks' lists of phrases part, in words."""
    for rank, own in enumerate(lists):
        if own != lists[0]:
            pairs = zip([*lists[0], "nothing"], [*own, "nothing"], strict=False)
            first, other = next(pair for pair in pairs if pair[0] != pair[1])
            return f"the ranks disagree: rank 0 has {first}, where rank {rank} has {other}"
    return None


def check_same(op: str, phrases: list[str]) -> None:
    """A ConsistencyError on all ranks unless their lists are equal. The job stays usable."""
    compare(op, phrases, first_difference)
