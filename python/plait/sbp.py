"""How a tensor lies along one axis of a placement."""

import operator

from plait._C import sbp

__all__ = ["broadcast", "partial_sum", "sbp", "split"]

_SPLITS = tuple(sbp(axis) for axis in range(6))

broadcast = sbp(-1)
"""Every rank holds the whole."""

partial_sum = sbp(-2)
"""The tensor is the sum of what the ranks hold."""


def split(dim: int) -> sbp:
    """Each rank holds a slice along `dim`; the first slices are longer if it does not divide."""
    if not 0 <= operator.index(dim) < len(_SPLITS):
        raise RuntimeError(f"split: dim must be from 0 to {len(_SPLITS) - 1}, but got {dim}")
    return _SPLITS[dim]
