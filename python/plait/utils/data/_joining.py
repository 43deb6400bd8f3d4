"""From each rank's rows to a global batch. All ranks agree on the batch, its end or its error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from plait import _C
from plait._core.placement import Sbps, check_placement, sbps_of
from plait._job import collectives
from plait._job.errors import ErrorRecord
from plait._ops.layouts import BROADCAST, PARTIAL_SUM
from plait._tensor import Tensor
from plait.utils.data._comparing import Mismatch, disagreement, first_mismatch, rows_named
from plait.utils.data._reading import Piece, Rereading, Share
from plait.utils.data._treespec import TreeSpec, filled, joined, treespec_of

_OP = "DataLoader"
_BY_ROWS = _C.sbp(0)


def _checked_sbps(placement: _C.placement, sbp: Sbps | None) -> tuple[_C.sbp, ...]:
    check_placement(_OP, placement)
    axes = placement.ranks.ndim
    if sbp is None:
        return (_BY_ROWS, *[BROADCAST] * (axes - 1))
    sbps = sbps_of(_OP, sbp)
    if len(sbps) != axes or PARTIAL_SUM in sbps:
        raise ValueError(
            f"DataLoader: {placement} needs a split or broadcast for each axis, but got {sbp}"
        )
    return sbps


def _verdict_on(reports: dict[int, dict[str, Any]], varying: set[str]) -> dict[str, Any]:
    """Rank 0's pure step, on the reports of the placement's ranks."""
    if failed := [each for each in reports.values() if "failure" in each]:
        return failed[0]
    (first_rank, first), *_ = reports.items()
    for rank, report in reports.items():
        if any(report.get(key) != first.get(key) for key in ("order", "total")):
            raise disagreement((first_rank, rank), "the samples of this batch")
    if not first:
        return first
    if mismatch := first_mismatch(
        {rank: each["checks"] for rank, each in reports.items()}, varying
    ):
        return {"mismatch": mismatch}
    # Replicas have the same rows, and the first speaks for them.
    speakers = {each["first_row"]: r for r, each in reversed(reports.items()) if "spec" in each}
    if not speakers:
        raise RuntimeError("DataLoader: the sampler gave a batch with no samples")
    spec = joined({r: reports[r]["spec"] for _, r in sorted(speakers.items())})
    first_reader = speakers[min(speakers)]
    return {"order": first["order"], "total": first["total"], "spec": spec, "by": first_reader}


def _ending_with(error: Exception) -> dict[str, Any]:
    return {"order": None, "failure": ErrorRecord(["builtins:RuntimeError"], [str(error)])}


class Joiner:
    """The layout of a loader's batches. Unless `is_batched`, every rank reads them whole.

    A user's `collate_fn` or `__getitems__` may look at all rows, as to find the longest. The ranks
    then take turns: each reads and collates a whole batch, and sends the others their parts.
    """

    def __init__(
        self, placement: _C.placement, sbp: Sbps | None, is_batched: bool, collates_whole: bool
    ) -> None:
        self.sbp = _checked_sbps(placement, sbp)
        by_rows = is_batched and _BY_ROWS in self.sbp
        as_read = tuple(
            s if by_rows and not collates_whole and s == _BY_ROWS else BROADCAST for s in self.sbp
        )
        # The one process of a dry run reads for the placement's first rank, whichever that is.
        rank = int(placement.ranks.flat[0]) if _C.is_dry_run() else _C.rank()
        has_others = placement.ranks.size > 1 and not _C.is_dry_run()
        self.share = Share(placement, as_read, rank, by_rows and collates_whole and has_others)
        self.is_reader = rank in placement.ranks
        self._is_split = _BY_ROWS in as_read
        mesh = zip(placement.ranks.shape, as_read, strict=True)
        self._parts = math.prod(size for size, each in mesh if each == _BY_ROWS)
        # The fields of a sample that have turned out to be random. Only rank 0 keeps them.
        self._varying: set[str] = set()

    def join_next(
        self, pieces: Iterator[Piece], reread: Callable[[Rereading], set[str]]
    ) -> Piece | None:
        """The next global batch, or None at the end. All ranks call it."""
        tensors: list[Tensor] = []
        piece, report = self._report(pieces, tensors) if self.is_reader else (None, None)
        reports = collectives.gather(report, _OP)
        verdict = collectives.broadcast(self._judge(reports) if reports else None, op=_OP)
        while "mismatch" in verdict:
            mismatch = Mismatch(*verdict["mismatch"])
            answers = collectives.gather(_answer(mismatch, piece, reread), _OP)
            verdict = collectives.broadcast(
                self._judge_again(mismatch, answers, reports) if reports else None, op=_OP
            )
        if not verdict:
            return None
        if "failure" in verdict:
            return Piece(verdict["order"], failure=ErrorRecord(*verdict["failure"]))
        own = iter(tensors)
        batch = filled(verdict["spec"], lambda leaf: self._global(next(own, None), leaf, verdict))
        return Piece(verdict["order"], batch)

    def _report(
        self, pieces: Iterator[Piece], tensors: list[Tensor]
    ) -> tuple[Piece | None, dict[str, Any]]:
        piece = None
        try:
            if (piece := next(pieces, None)) is None:
                return None, {}
            if isinstance(piece.failure, ErrorRecord):
                failure = piece.failure
                failure = failure._replace(note=f"On rank {_C.rank()}. {failure.note}")
                return piece, {"order": piece.order, "failure": failure}
            if piece.failure is not None:
                raise piece.failure
            report: dict[str, Any] = {"order": piece.order, "total": piece.total}
            report |= {"first_row": piece.rows.start, "checks": piece.checks}
            if piece.rows:
                rows = len(piece.rows) if self._is_split else None
                report["spec"] = treespec_of(piece.value, rows, tensors)
            return piece, report
        except Exception as error:
            failure = ErrorRecord.with_traceback(error, f"on rank {_C.rank()}")
            return piece, {"order": piece.order if piece else None, "failure": failure}

    def _judge(self, reports: list[Any]) -> dict[str, Any]:
        try:
            return _verdict_on({rank: reports[rank] for rank in self.share.readers}, self._varying)
        except RuntimeError as error:
            return _ending_with(error)

    def _judge_again(
        self, mismatch: Mismatch, answers: list[Any], reports: list[Any]
    ) -> dict[str, Any]:
        if failed := [each for each in answers if "failure" in each]:
            return dict(failed[0])
        self._varying.update(*(each["varying"] for each in answers))
        if steady := [each for each in mismatch.fields if each not in self._varying]:
            what = (
                f"what the dataset holds: {steady[0]} differs in rows {mismatch.rows} of this batch"
            )
            return _ending_with(disagreement(mismatch.ranks, what))
        return self._judge(reports)

    def _global(self, rows: Tensor | None, leaf: TreeSpec, verdict: dict[str, Any]) -> Tensor:
        placement, as_read, total = self.share.placement, self.share.sbp, verdict["total"]
        if self.share.takes_turns:
            reader = _C.placement(placement.type, [verdict["by"]])
            whole = _C.local_to_global(rows, reader, BROADCAST, False, False)
        elif _C.is_dry_run() and self._parts > 1:  # Nobody has read the other ranks' rows.
            whole = _C.empty([total, *leaf["shape"]], _C.dtype[leaf["dtype"]], placement, as_read)
        else:
            if rows is None:
                rows = _C.empty([0] * self._is_split + leaf["shape"], _C.dtype[leaf["dtype"]])
            # The specs have been compared, so only uneven parts need another exchange of shapes.
            # A whole batch may be the dataset's own memory, which the program may write to.
            whole = _C.local_to_global(
                rows, placement, as_read, total % self._parts != 0, not self._is_split
            )
        wanted = [
            BROADCAST if each.split_axis is None or each.split_axis >= whole.ndim else each
            for each in self.sbp
        ]
        return _C.global_to_global(whole, placement, wanted, None, False)


def _answer(
    mismatch: Mismatch, piece: Piece | None, reread: Callable[[Rereading], set[str]]
) -> dict[str, Any]:
    """Which of the mismatched fields this rank finds to be random."""
    if _C.rank() not in mismatch.ranks or not (piece and piece.task and piece.checks):
        return {"varying": []}
    first = piece.checks[mismatch.rows]
    try:
        request = Rereading(piece.task, rows_named(mismatch.rows), first, set(mismatch.fields))
        return {"varying": sorted(reread(request))}
    except RuntimeError as error:  # A worker has died.
        return {"order": None, "failure": ErrorRecord.with_traceback(error, f"on rank {_C.rank()}")}
