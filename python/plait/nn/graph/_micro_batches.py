"""Cuts a traced graph's inputs into micro-batches, and joins their results."""

from collections.abc import Sequence

from plait import _C
from plait._ops.assembly import cat
from plait._tensor import Tensor
from plait.sbp import broadcast, split


def _splits_rows(x: Tensor) -> bool:
    return x.is_global and split(0) in x.sbp


def _piece(x: Tensor, whole: Tensor, index: int, count: int) -> Tensor:
    rows = x.shape[0] // count
    piece = whole.narrow(0, index * rows, rows)
    return piece.clone() if x.is_local else piece.to_global(sbp=x.sbp, copy=True)


def cut(capture: _C.Capture, inputs: list[Tensor], count: int) -> list[list[Tensor]]:
    """The inputs of each micro-batch, dense and in their layouts, each made just before its use."""
    if count == 1:
        return [inputs]
    for x in inputs:
        if x.ndim == 0 or x.shape[0] % count:
            raise RuntimeError(
                f"an input of shape {tuple(x.shape)}, at {_C.user_line()}, does not divide into "
                f"{count} micro-batches along its first axis; make the batch a multiple of {count}"
            )
    wholes = [
        x.to_global(sbp=[broadcast if s == split(0) else s for s in x.sbp]) if x.is_global else x
        for x in inputs
    ]
    batches = []
    for index in range(count):
        capture.set_phase(_C.Phase.prologue, index)
        batches.append([_piece(*pair, index, count) for pair in zip(inputs, wholes, strict=True)])
    capture.set_phase(_C.Phase.prologue)
    return batches


def joined(capture: _C.Capture, pieces: Sequence[Tensor]) -> Tensor:
    """One result along the first axis; those with no axes become a vector."""
    first, count = pieces[0], len(pieces)
    if count == 1:
        return first
    if _splits_rows(first):
        return cat(list(pieces)).to_global(sbp=first.sbp)
    rows = first.shape[0] if first.ndim else 1
    whole = first.new_empty((rows * count, *first.shape[1:]))
    capture.set_phase(_C.Phase.collect)
    for index, piece in enumerate(pieces):
        whole.narrow(0, index * rows, rows).copy_(piece)
    capture.set_phase(_C.Phase.epilogue)
    return whole
