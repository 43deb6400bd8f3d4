"""Filling a tensor of any layout from a saved value."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait import _C
from plait._dtypes import NUMPY_TYPES
from plait._ops.conversion import copy_of_array
from plait._ops.layouts import PARTIAL_SUM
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
    if _C.is_blank(target):
        return
    if isinstance(source, Tensor) and source.is_global:
        value = source.detach()
        _C.copy_(target, value if target.is_global else _C.whole_value(value))
        return

    offsets, sizes = _C.region_of(target)
    spans = [slice(first, first + size) for first, size in zip(offsets, sizes, strict=True)]
    region: Any = (*spans, ...)
    if isinstance(source, Tensor):
        _C.load_region_(target, source.detach()[region])
    elif target.is_cuda or (target.is_global and PARTIAL_SUM in target.sbp):
        _C.load_region_(target, copy_of_array("load", source[region], target.dtype))
    else:
        if target.is_local or _C.rank() in target.placement.ranks:
            _write_array(_C.to_local(target, False) if target.is_global else target, source[region])
        _C.copy_(target, target)  # This moves nothing, but tells autograd of the write.


def _write_array(piece: Tensor, values: NDArray[Any]) -> None:
    """Converts straight into the tensor's memory, even from a read-only or misaligned array."""
    if piece.dtype in NUMPY_TYPES:
        np.copyto(_C.to_array(piece), values, casting="unsafe")
    elif values.size <= _STAGED_ELEMENTS:
        _C.copy_(piece, copy_of_array("load", values, piece.dtype))
    else:
        rows = max(1, _STAGED_ELEMENTS * len(values) // values.size)
        for first in range(0, len(values), rows):
            part = slice(first, first + rows)
            piece[part] = copy_of_array("load", values[part], piece.dtype)
