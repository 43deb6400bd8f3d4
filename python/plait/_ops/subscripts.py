"""`x[key]` and `x[key] = value`.

Integers, slices, None and the ellipsis give a view. Index tensors and masks then pick from that
view, along one axis into which all the axes that they index are merged.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from plait import _C
from plait._dtypes import check_fits
from plait._ops import primitives as prim
from plait._ops.arguments import broadcast_shapes, check_tensor
from plait._ops.creation import data_beside
from plait._ops.indexing import nonzero
from plait._ops.layouts import constant, positions
from plait._ops.pointwise import masked_fill

if TYPE_CHECKING:
    from plait._tensor import Tensor

_MASK_TYPES = (_C.dtype.bool, _C.dtype.uint8)


def _parse_entry(x: Tensor, entry: Any) -> Any:
    """An entry of a key as an int, int64 indices or a bool mask."""
    if isinstance(entry, bool | np.bool_):
        return constant(x, bool(entry), dtype=_C.dtype.bool)
    if isinstance(entry, list | tuple | range | np.ndarray):
        array = np.asarray(entry)
        entry = data_beside("index", x, array if array.size else array.astype(np.int64))
    if not isinstance(entry, _C.TensorBase):
        if not hasattr(entry, "__index__"):
            raise IndexError(
                "index: expected integers, slices, None, ..., masks or integer tensors, not "
                f"{type(entry).__name__}"
            )
        return operator.index(entry)
    if entry.dtype.is_floating_point:
        raise IndexError(f"index: an index tensor must be integer or bool, not {entry.dtype}")
    if entry.dtype in _MASK_TYPES:
        return _C.cast(entry, _C.dtype.bool)
    indices = _C.cast(entry, _C.dtype.int64)
    # As in PyTorch, one number gives a view. A mix of local and global is left for an op to refuse.
    return int(indices) if not entry.ndim and entry.is_local == x.is_local else indices


def _axes_used(entry: Any) -> int:
    is_mask = isinstance(entry, _C.TensorBase) and entry.dtype is _C.dtype.bool
    return int(entry.ndim) if is_mask else 1


def _view_and_picks(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that `key` selects, and its index tensors by the first axis of it that each uses."""
    sizes = tuple(x.shape)
    entries = list(key) if isinstance(key, tuple) else [key]
    spare = len(sizes)  # The axes that no entry uses.
    for place, entry in enumerate(entries):
        if type(entry) is slice or type(entry) is int:
            spare -= 1
        elif entry is not None and entry is not Ellipsis:
            entries[place] = _parse_entry(x, entry)
            spare -= _axes_used(entries[place])
    if spare < 0:
        raise IndexError(f"index: too many indices for a tensor of shape {sizes}")

    view, axis = x, 0
    shape: list[int] = []
    picks: dict[int, Tensor] = {}
    for entry in entries:
        if type(entry) is slice:
            if entry.step is not None and entry.step <= 0:
                raise ValueError(f"index: a step must be positive, not {entry.step}; use flip")
            span = range(sizes[axis])[entry]
            if len(span) != sizes[axis]:
                view = _C.narrow(view, axis, span.start, len(span), span.step)
            shape.append(len(span))
            axis += 1
        elif type(entry) is int:
            size = sizes[axis]
            if not -size <= entry < size:
                raise IndexError(f"index {entry} is out of range for axis {axis} of size {size}")
            view = _C.narrow(view, axis, entry % size, 1)
            axis += 1
        elif entry is None:
            shape.append(1)
        elif entry is Ellipsis:
            shape += sizes[axis : axis + spare]
            axis, spare = axis + spare, 0
        else:
            covered = sizes[axis : axis + _axes_used(entry)]
            if entry.dtype is _C.dtype.bool and entry.shape != covered:
                raise IndexError(
                    f"index: a mask of shape {tuple(entry.shape)} does not match {sizes} from axis "
                    f"{axis} on"
                )
            picks[len(shape)] = entry
            shape += covered or (1,)
            axis += len(covered)
    shape += sizes[axis:]
    if view.shape != tuple(shape) or (view is x and not picks):
        view = _C.reshape(view, shape)
    return view, picks


class _Merged:
    """A view as `source`, in which `indices` along the one `axis` pick what all its indices do."""

    def __init__(self, view: Tensor, picks: dict[int, Tensor]) -> None:
        by_axis: dict[int, Tensor] = {}
        for first, pick in picks.items():
            if pick.dtype is _C.dtype.bool:
                by_axis.update(enumerate(nonzero(pick, as_tuple=True), first))
            else:
                by_axis[first] = pick
        axes = list(by_axis)
        if len(axes) > 1 and axes[-1] - axes[0] >= len(axes):
            # The picked axes are not neighbours, so the result has them first.
            view = _C.permute(view, axes + [axis for axis in range(view.ndim) if axis not in axes])
            axes = list(range(len(axes)))
        self.view, self.axis = view, axes[0]
        if len(axes) == 1:
            self.source, (self.indices,) = view, by_axis.values()
            return

        shape, end = tuple(view.shape), axes[-1] + 1
        sizes = shape[self.axis : end]
        self.indices = self._row_major(list(by_axis.values()), sizes)
        self.source = _C.reshape(view, (*shape[: self.axis], math.prod(sizes), *shape[end:]))

    @staticmethod
    def _row_major(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        try:
            broadcast_shapes(*(each.shape for each in indices))
        except RuntimeError as error:
            raise IndexError(f"index: {error}") from None
        # Looking an index up among its axis's positions checks it, and counts it from the start.
        offsets = [
            prim.index(each, positions(each, size) * math.prod(sizes[place + 1 :]), axes=(0,))
            for place, (each, size) in enumerate(zip(indices, sizes, strict=True))
        ]
        return sum(offsets[1:], offsets[0])

    def read(self) -> Tensor:
        return prim.index(self.indices, self.source, axes=(self.axis,))

    def write(self, op: _C.Op, value: Tensor) -> None:
        before, after = self.source.shape[: self.axis], self.source.shape[self.axis + 1 :]
        values = _fitted(value, (*before, *self.indices.shape, *after))
        result = op(values, self.indices, self.source, axes=(self.axis,))
        _C.copy_(self.view, _C.reshape(result, self.view.shape))


def _fitted(value: Tensor, shape: Sequence[int]) -> Tensor:
    """`value` in the shape that it is assigned to. It may have extra leading axes of size 1."""
    extra = value.ndim - len(shape)
    if extra > 0 and value.shape[:extra].numel() == 1:
        value = _C.reshape(value, value.shape[extra:])
    return value if value.shape == shape else _C.expand(value, shape)


def getitem(input: Tensor, key: Any) -> Tensor:
    """`input[key]`."""
    if type(key) is int and (shape := tuple(input.shape)) and 0 <= key < shape[0]:
        return _C.reshape(_C.narrow(input, 0, key, 1), shape[1:])
    view, picks = _view_and_picks(input, key)
    return _Merged(view, picks).read() if picks else view


def setitem(input: Tensor, key: Any, value: Any) -> None:
    """`input[key] = value`."""
    view, picks = _view_and_picks(input, key)
    if isinstance(value, list | tuple | np.ndarray):
        value = data_beside("index assignment", input, value, input.dtype)
    is_tensor = isinstance(value, _C.TensorBase)
    check_fits("index assignment", value, input.dtype)
    if not picks:
        if is_tensor:
            _C.copy_(view, _fitted(value, view.shape))
        else:
            _C.fill_(view, value)
        return

    (first, pick), *others = picks.items()
    if pick.dtype is _C.dtype.bool and not others and not (is_tensor and value.ndim):
        # One value under one mask needs no positions, and so no transfer.
        mask = _C.reshape(pick, (*pick.shape, *[1] * (view.ndim - first - pick.ndim)))
        _C.copy_(view, masked_fill(view, mask, value))
        return
    values = _C.cast(value, input.dtype) if is_tensor else constant(input, value)
    _Merged(view, picks).write(prim.index_put, values)


def index_put_(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`input[indices] = values`; with `accumulate`, adds them as often as an index occurs."""
    check_tensor("index_put_", values)
    if values.dtype is not input.dtype:
        raise RuntimeError(f"index_put_: cannot put {values.dtype} values into {input.dtype}")
    view, picks = _view_and_picks(input, tuple(indices))
    if picks:
        _Merged(view, picks).write(prim.index_add if accumulate else prim.index_put, values)
    else:
        _C.copy_(view, view + values if accumulate else values)
    return input


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`index_put_` on a copy."""
    return index_put_(prim.clone(input), indices, values, accumulate)
