"""Reading and checking the arguments that many functions share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from plait import _C
from plait._core.dtypes import HALF_TYPES, can_cast

if TYPE_CHECKING:
    from plait._tensor import Tensor

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number"
Ints: TypeAlias = int | Sequence[int]


def check_tensor(op: str, value: object) -> None:
    """Raises TypeError unless `value` is a tensor."""
    if not isinstance(value, _C.TensorBase):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{op}: expected a tensor, not {kind}; use plait.tensor")


def check_floating(op: str, x: Tensor) -> None:
    """Raises unless `x` is a tensor of a floating dtype."""
    check_tensor(op, x)
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"{op}: needs a floating tensor, not {x.dtype}; convert it with float()")


def wrap_axis(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the start. With no axes, 0 and -1 are allowed, as in PyTorch."""
    count = ndim or 1
    dim = operator.index(dim)
    if not -count <= dim < count:
        raise IndexError(
            f"{op}: Dimension out of range (expected to be in range of [{-count}, {count - 1}], "
            f"but got {dim})"
        )
    return dim % count


def axis_of(op: str, x: Tensor, dim: int) -> int:
    """The axis of `x` that `dim` names."""
    check_tensor(op, x)
    return wrap_axis(op, dim, x.ndim)


def ints_of(value: Ints) -> tuple[int, ...]:
    """One int, or a sequence of them, as a tuple."""
    if isinstance(value, int):
        return (value,)
    return tuple(value) if isinstance(value, Sequence) else (operator.index(value),)


def axes_of(op: str, x: Tensor, dim: Ints | None) -> tuple[int, ...]:
    """The distinct axes of `x` that `dim` names; None, or an empty sequence, names them all."""
    check_tensor(op, x)
    ndim = x.ndim
    if dim is None:
        return tuple(range(ndim))
    if type(dim) is int and -ndim <= dim < ndim:
        return (dim % ndim,)
    axes = tuple(wrap_axis(op, each, ndim) for each in ints_of(dim))
    if len(set(axes)) != len(axes):
        raise RuntimeError(f"{op}: dim={dim} names an axis more than once")
    return axes if axes and ndim else tuple(range(ndim))


def sizes_of(op: str, spread: tuple[Any, ...], named: Ints | None = None) -> Sequence[int]:
    """The sizes of `f(2, 3)`, `f((2, 3))` or `f(size=(2, 3))`."""
    if named is not None:
        if spread:
            raise TypeError(f"{op}: got sizes both by position, {spread}, and by name, {named}")
        return ints_of(named)
    if len(spread) == 1 and isinstance(spread[0], tuple | list):
        return spread[0]
    return spread


def broadcast_shapes(*shapes: Ints) -> tuple[int, ...]:
    """The shape that tensors of these shapes broadcast to."""
    tuples = [ints_of(shape) for shape in shapes]
    result = [1] * max(map(len, tuples), default=0)
    for shape in tuples:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise RuntimeError(f"the shapes {tuples} do not broadcast together")
                result[axis] = size
    return tuple(result)


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32 if it is floating, so that a composition rounds only once."""
    return _C.cast(x, _C.dtype.float32) if x.dtype in HALF_TYPES else x


def check_fit(op: str, result: Tensor, out: Tensor) -> None:
    """Raises unless `result` can be written to `out`."""
    check_tensor(op, out)
    if result.shape != out.shape:
        raise RuntimeError(
            f"{op}: the result has shape {tuple(result.shape)}, but the tensor that it is written "
            f"to has {tuple(out.shape)}"
        )
    if not can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"{op}: a {result.dtype} result cannot be written to {out.dtype}")
    if result.is_global and out.is_global and result.placement != out.placement:
        raise RuntimeError(
            f"{op}: the result is on {result.placement}, but the tensor that it is written to is "
            f"on {out.placement}; move one with to_global()"
        )


def deliver(op: str, result: Tensor, out: Tensor | None) -> Tensor:
    """`result`, or `out` once `result` has been checked against it and written there."""
    if out is None:
        return result
    check_fit(op, result, out)
    _C.copy_(out, result)
    return out
