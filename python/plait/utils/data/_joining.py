"""From each rank's rows to a global batch. All ranks agree on the batch, its end or its error."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from plait import _C, _together
from plait._casts import Sbps, check_placement, sbps_of
from plait._ops.layouts import BROADCAST, PARTIAL_SUM
from plait._tensor import Tensor
from plait.utils.data._failure import Failure
from plait.utils.data._outline import Outline, filled, joined, outline_of
from plait.utils.data._reading import Piece, Share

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


def _verdict_on(reports: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's pure step, on the reports of the placement's ranks."""
    if failed := [each for each in reports.values() if "failure" in each]:
        return failed[0]
    (first_rank, first), *_ = reports.items()
    for rank, report in reports.items():
        if any(report.get(key) != first.get(key) for key in ("order", "total")):
            raise RuntimeError(
                f"DataLoader: ranks {first_rank} and {rank} disagree on the samples of this batch. "
                "With a placement all ranks need the same dataset and sampler: call manual_seed "
                "before random_split, sort lists of files, and do not shard the data by rank"
            )
    if not first:
        return first
    # Replicas have the same rows, and the first speaks for them.
    speakers = {each["first_row"]: r for r, each in reversed(reports.items()) if "outline" in each}
    if not speakers:
        raise RuntimeError("DataLoader: the sampler gave a batch with no samples")
    return first | {
        "outline": joined({r: reports[r]["outline"] for _, r in sorted(speakers.items())})
    }


class Joiner:
    """The layout of a loader's batches. Unless `is_batched`, every rank reads them whole."""

    def __init__(self, placement: _C.placement, sbp: Sbps | None, is_batched: bool) -> None:
        self.sbp = _checked_sbps(placement, sbp)
        as_read = tuple(s if is_batched and s == _BY_ROWS else BROADCAST for s in self.sbp)
        # The one process of a dry run reads for the placement's first rank, whichever that is.
        rank = int(placement.ranks.flat[0]) if _C.is_dry_run() else _C.rank()
        self.share = Share(placement, as_read, rank)
        self.is_reader = rank in placement.ranks
        self._is_split = _BY_ROWS in as_read
        mesh = zip(placement.ranks.shape, as_read, strict=True)
        self._parts = math.prod(size for size, each in mesh if each == _BY_ROWS)

    def join_next(self, pieces: Iterator[Piece]) -> Piece | None:
        """The next global batch, or None at the end. All ranks call it."""
        tensors: list[Tensor] = []
        reports = _together.gather(self._report(pieces, tensors) if self.is_reader else None, _OP)
        verdict = _together.share(self._judge(reports) if reports else None, op=_OP)
        if not verdict:
            return None
        if "failure" in verdict:
            return Piece(verdict["order"], failure=Failure(*verdict["failure"]))
        own = iter(tensors)
        batch = filled(
            verdict["outline"], lambda leaf: self._global(next(own, None), leaf, verdict["total"])
        )
        return Piece(verdict["order"], batch)

    def _report(self, pieces: Iterator[Piece], tensors: list[Tensor]) -> dict[str, Any]:
        piece = None
        try:
            if (piece := next(pieces, None)) is None:
                return {}
            if isinstance(piece.failure, Failure):
                origin = f"On rank {_C.rank()}. {piece.failure.origin}"
                return {"order": piece.order, "failure": piece.failure._replace(origin=origin)}
            if piece.failure is not None:
                raise piece.failure
            report = {"order": piece.order, "total": piece.total, "first_row": piece.rows.start}
            if not piece.rows:
                return report
            rows = len(piece.rows) if self._is_split else None
            return report | {"outline": outline_of(piece.value, rows, tensors)}
        except Exception as error:
            failure = Failure.of(error, f"on rank {_C.rank()}")
            return {"order": piece.order if piece else None, "failure": failure}

    def _judge(self, reports: list[Any]) -> dict[str, Any]:
        of_readers = {rank: reports[rank] for rank in self.share.placement.ranks.ravel().tolist()}
        try:
            return _verdict_on(of_readers)
        except RuntimeError as error:
            return {"order": None, "failure": Failure("builtins:RuntimeError", str(error), "")}

    def _global(self, rows: Tensor | None, leaf: Outline, total: int) -> Tensor:
        placement, as_read, _ = self.share
        if rows is None:
            rows = _C.empty([0] * self._is_split + leaf["shape"], _C.dtype[leaf["dtype"]])
        if _C.is_dry_run() and self._parts > 1:  # Nobody has read the other ranks' rows.
            whole = _C.empty([total, *leaf["shape"]], rows.dtype, placement, as_read)
        else:
            # The outlines have been compared, so only uneven parts need another exchange of shapes.
            # A whole batch may be the dataset's own memory, which a replica must not overwrite.
            whole = _C.local_to_global(
                rows, placement, as_read, total % self._parts != 0, not self._is_split
            )
        wanted = [
            BROADCAST if each.split_axis is None or each.split_axis >= whole.ndim else each
            for each in self.sbp
        ]
        return _C.global_to_global(whole, None, wanted, None, False)
