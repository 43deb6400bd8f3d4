"""Lays NumPy arrays out over ranks, with arithmetic that shares nothing with plait's own."""

import numpy as np

import plait as flow
from plait.sbp import broadcast, partial_sum, split


def sbps_for(ndim):
    return [*map(split, range(ndim)), broadcast, partial_sum]


def _addends(whole, count, rng):
    """Unequal parts of mixed sign. Whole numbers keep the sum of short fractions exact."""
    if whole.dtype == bool:
        owner = rng.integers(count, size=whole.shape)
        return [whole & ((owner == i) | (rng.random(whole.shape) < 0.3)) for i in range(count)]
    others = [rng.integers(-9, 10, whole.shape).astype(whole.dtype) for _ in range(count - 1)]
    return [whole - sum(others, np.zeros_like(whole)), *others]


def piece_of(whole, placement, sbps, rank, seed=0):
    """What `rank` holds, or None outside the placement."""
    found = np.argwhere(placement.ranks == rank)
    if not len(found):
        return None
    piece = np.asarray(whole)
    for axis, (sbp, index) in enumerate(zip(sbps, found[0], strict=True)):
        count = placement.ranks.shape[axis]
        if sbp == partial_sum:
            piece = _addends(piece, count, np.random.default_rng([seed, axis]))[index]
        elif sbp != broadcast:
            piece = np.array_split(piece, count, sbp.split_axis)[index]
    return np.array(piece)


def spread(whole, placement, sbp, seed=0, requires_grad=False):
    """`whole` as a global leaf."""
    sbps = sbp if isinstance(sbp, list | tuple) else [sbp]
    piece = piece_of(whole, placement, sbps, flow.env.get_rank(), seed)
    local = None if piece is None else flow.from_numpy(piece)
    return flow.local_to_global(local, placement, sbps).requires_grad_(requires_grad)


def short_fractions(rng, shape, low=-2.0, high=2.0):
    """Multiples of 1/64, so that ties and comparisons survive being cut into addends."""
    return np.asarray(rng.integers(int(low * 64), int(high * 64) + 1, shape) / 64)
