"""Shows or forbids the transfers that a block of code makes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from plait import _C


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """The lines of a table. `sides` has "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, sides, widths, strict=False)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells)


class Trace:
    """The transfers of this rank within a `with` block. It prints as a table by line."""

    def __init__(self) -> None:
        self._recorder = _C.TransferLog()

    def __enter__(self) -> Self:
        self._recorder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._recorder.stop()

    @property
    def events(self) -> list[_C.Transfer]:
        """Each has `kind`, `ranks`, `nbytes` (logical), `received` (by this rank) and `line`."""
        return self._recorder.events

    def __str__(self) -> str:
        alike: dict[tuple[str, str, str], list[_C.Transfer]] = defaultdict(list)
        for event in self.events:
            alike[event.line, event.kind, str(event.ranks)].append(event)
        if not alike:
            return "no transfers"
        rows = [("line", "kind", "ranks", "count", "bytes", "received")]
        for key, events in alike.items():
            nbytes, received = sum(e.nbytes for e in events), sum(e.received for e in events)
            rows.append((*key, str(len(events)), f"{nbytes:,}", f"{received:,}"))
        return "\n".join(aligned(rows, "<<<>>>"))


def trace() -> Trace:
    """Records this rank's transfers: `with comm.trace() as t:`."""
    return Trace()


@contextmanager
def forbid_implicit() -> Iterator[None]:
    """Makes an op that would communicate raise instead. An explicit `to_global` still works."""
    outer = _C.forbid_implicit(True)
    try:
        yield
    finally:
        _C.forbid_implicit(outer)
