"""Filling a tensor of any layout from a saved value."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait._dtypes import NUMPY_TYPES
from plait._ops.conversion import copy_of_array, is_shareable
from plait._tensor import Tensor

Saved: TypeAlias = Tensor | NDArray[Any]

# NumPy has no bfloat16, so such values pass through a tensor of about this size.
_STAGED_ELEMENTS = 1 << 16


def load_into(target: Tensor, source: Saved) -> None:
    """Gives `target` the logical value of `source`, which has its shape.

    A local `source` is the whole value. Each rank touches only its own region of it, so a file that
    is mapped into memory is read once, however many ranks there are.
    """
    target = target.detach()
    if isinstance(source, Tensor) and source.is_global:
        value = source.detach()
        _C.copy_(target, value if target.is_global else _C.whole_value(value))
        return

    offsets, sizes = _C.region_of(target)
    spans = [slice(first, first + size) for first, size in zip(offsets, sizes, strict=True)]
    region: Any = (*spans, ...)
    if target.is_global and _C.rank() not in target.placement.ranks:
        block = _C.empty(sizes, target.dtype)
    elif isinstance(source, Tensor):
        block = source.detach()[region]
    else:
        block = _as_block(target, source[region])
    _C.load_region_(target, block)


def _as_block(target: Tensor, values: NDArray[Any]) -> Tensor:
    if is_shareable(values):
        return _C.from_array(values)
    # Other memory goes straight into the target's own, so that no second copy is ever held.
    piece = _C.to_local(target, False) if target.is_global else target
    if target.dtype in NUMPY_TYPES:
        np.copyto(_C.to_array(piece), values, casting="unsafe")
    elif values.size <= _STAGED_ELEMENTS:
        _C.copy_(piece, copy_of_array("load", values, target.dtype))
    else:
        rows = max(1, _STAGED_ELEMENTS * len(values) // values.size)
        for first in range(0, len(values), rows):
            part = slice(first, first + rows)
            piece[part] = copy_of_array("load", values[part], target.dtype)
    return piece
