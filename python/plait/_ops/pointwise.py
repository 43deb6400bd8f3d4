"""Elementwise functions that take options or several primitives. The others are in `published`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from plait import _C
from plait import ops as prim
from plait._core import autocast
from plait._core.dtypes import check_fits, finfo
from plait._ops import published
from plait._ops.aliases import with_out
from plait._ops.arguments import Number, Operand, check_floating, check_tensor, deliver, widened
from plait._ops.conversion import item
from plait._ops.layouts import without_partial

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = [
    "absolute", "add", "addcdiv", "addcmul", "allclose", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctanh", "clamp", "clamp_max", "clamp_min", "clip", "div", "divide", "equal",
    "frac", "greater", "greater_equal", "isclose", "isfinite", "isneginf", "isposinf", "lerp",
    "less", "less_equal", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor",
    "logit", "masked_fill", "multiply", "nan_to_num", "negative", "not_equal", "pow", "round",
    "rsub", "sign", "square", "sub", "subtract", "true_divide", "xlogy",
]  # fmt: skip


def _scaled(op: str, input: Operand, other: Operand, alpha: Number) -> Operand:
    dtype = _C.result_type(input, other)
    if isinstance(alpha, float) and not dtype.is_floating_point:
        raise RuntimeError(f"{op}: alpha must be an integer for {dtype} operands, not {alpha}")
    if not isinstance(other, _C.TensorBase):
        return other * alpha
    return _C.cast(other, dtype) * (bool(alpha) if dtype is _C.dtype.bool else alpha)


def add(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input + alpha * other."""
    return prim.add(input, other if alpha == 1 else _scaled("add", input, other, alpha), out=out)


def sub(input: Operand, other: Operand, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """input - alpha * other."""
    return prim.sub(input, other if alpha == 1 else _scaled("sub", input, other, alpha), out=out)


def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """other - alpha * input."""
    return sub(other, input, alpha=alpha)


_DIVISIONS: dict[str | None, _C.Op] = {
    None: prim.div,
    "trunc": prim.trunc_divide,
    "floor": prim.floor_divide,
}


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """The quotient: exact, or rounded by "trunc" or "floor"."""
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(f'div: rounding_mode is None, "trunc" or "floor", not {rounding_mode!r}')
    return _DIVISIONS[rounding_mode](input, other, out=out)


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    """`input` to the power of `exponent`."""
    return prim.pow(input, exponent, out=out)


def sign(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """-1, 0 or 1, by the sign."""
    check_tensor("sign", input)
    return prim.ne(input, 0, out=out) if input.dtype is _C.dtype.bool else prim.sign(input, out=out)


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """x * x."""
    return prim.pow(input, 2, out=out)


def round(input: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    """The nearest number with that many decimals; a tie goes to the even one."""
    if not decimals:
        return prim.round(input, out=out)
    check_floating("round", input)
    x, scale = widened(input), 10.0 ** math.fabs(decimals)
    rounded = prim.round(x * scale) / scale if decimals > 0 else prim.round(x / scale) * scale
    return deliver("round", _C.cast(rounded, input.dtype), out)


def frac(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The part after the point, with the sign of the element."""
    check_floating("frac", input)
    x = without_partial(input)
    return prim.sub(x, prim.trunc(x.detach()), out=out)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    x = without_partial(input)
    return prim.bitwise_not(prim.bitwise_or(prim.isnan(x), prim.isinf(x)))


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is plus infinity."""
    return prim.eq(input, math.inf)


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is minus infinity."""
    return prim.eq(input, -math.inf)


def _truth(x: Operand) -> Operand:
    return _C.cast(x, _C.dtype.bool) if isinstance(x, _C.TensorBase) else bool(x)


def logical_not(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Whether each element is zero."""
    return prim.bitwise_not(_truth(input), out=out)


def logical_and(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether both elements are not zero."""
    return prim.bitwise_and(_truth(input), _truth(other), out=out)


def logical_or(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether either element is not zero."""
    return prim.bitwise_or(_truth(input), _truth(other), out=out)


def logical_xor(input: Tensor, other: Operand, *, out: Tensor | None = None) -> Tensor:
    """Whether exactly one of the elements is not zero."""
    return prim.ne(_truth(input), _truth(other), out=out)


def _bounded(x: Tensor, bound: Operand, limit: _C.Op, is_within: _C.Op) -> Tensor:
    if not _C.is_grad_enabled() or not (x.requires_grad or getattr(bound, "requires_grad", False)):
        return limit(x, bound)
    # `limit` alone would halve the gradient of an element that equals the bound.
    return prim.where(is_within(x, bound), x, limit(x.detach(), bound))


def clamp(
    input: Tensor,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Each element brought into [min, max]. Where `min > max`, it becomes `max`."""
    check_tensor("clamp", input)
    if min is None and max is None:
        raise RuntimeError("clamp: give min, max or both")
    bounds = [bound for bound in (min, max) if bound is not None]
    x = _C.cast(without_partial(input), _C.result_type(input, *bounds))
    for bound in bounds:
        check_fits("clamp", bound, x.dtype)
    if min is not None:
        x = _bounded(x, min, prim.maximum, prim.ge)
    if max is not None:
        x = _bounded(x, max, prim.minimum, prim.le)
    return deliver("clamp", x, out)


def clamp_min(input: Tensor, min: Operand, *, out: Tensor | None = None) -> Tensor:
    """Each element raised to at least `min`."""
    return clamp(input, min=min, out=out)


def clamp_max(input: Tensor, max: Operand, *, out: Tensor | None = None) -> Tensor:
    """Each element lowered to at most `max`."""
    return clamp(input, max=max, out=out)


def as_element(op: str, value: Operand, dtype: _C.dtype) -> Operand:
    """A value that is to be stored in a tensor of `dtype`, in a form that does not promote it."""
    if isinstance(value, _C.TensorBase):
        if value.ndim:
            raise RuntimeError(f"{op}: the value must have no axes, not {tuple(value.shape)}")
        return _C.cast(value, dtype)
    if dtype.is_floating_point:
        return value
    check_fits(op, value, dtype)
    return bool(value) if dtype is _C.dtype.bool else int(value)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with `value` wherever `mask` is true."""
    check_tensor("masked_fill", mask)
    if mask.dtype is not _C.dtype.bool:
        raise RuntimeError(f"masked_fill: the mask must be bool, not {mask.dtype}; use mask.bool()")
    return prim.where(mask, as_element("masked_fill", value, input.dtype), input)


@with_out
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`input` with numbers for NaN and the infinities: by default 0 and the dtype's limits."""
    if not input.dtype.is_floating_point:
        return prim.clone(input)
    x, largest = without_partial(input), finfo(input.dtype).max
    result = prim.where(prim.isnan(x), nan or 0.0, x)
    result = prim.where(prim.eq(x, math.inf), largest if posinf is None else posinf, result)
    return prim.where(prim.eq(x, -math.inf), -largest if neginf is None else neginf, result)


@with_out
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """input + weight * (end - input), exact at both ends."""
    check_floating("lerp", input)
    if not autocast.dtypes_agree(end, input):
        raise RuntimeError(f"lerp: the ends have different dtypes, {input.dtype} and {end.dtype}")
    start, stop = widened(input), widened(end)
    span = stop - start
    if isinstance(weight, _C.TensorBase):
        weight = widened(weight)
        result = prim.where(weight < 0.5, start + weight * span, stop - span * (1 - weight))
    else:
        result = start + weight * span if weight < 0.5 else stop - span * (1 - weight)
    return _C.cast(result, _C.promote_types(input.dtype, end.dtype))


@with_out
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    dtype = _C.result_type(input, tensor1, tensor2)
    product = widened(_C.cast(tensor1, dtype)) * tensor2 * as_element("addcmul", value, dtype)
    return _C.cast(input + product, dtype)


@with_out
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    if not _C.result_type(tensor1, tensor2).is_floating_point:
        raise RuntimeError(
            f"addcdiv: cannot divide {tensor1.dtype} by {tensor2.dtype}; use float()"
        )
    dtype = _C.result_type(input, tensor1, tensor2)
    return _C.cast(input + widened(_C.cast(tensor1, dtype)) * value / tensor2, dtype)


@with_out
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """log(exp(input) + exp(other)), without overflow."""
    check_floating("logaddexp", input)
    a, b = widened(without_partial(input)), widened(without_partial(other))
    # Equal infinities would give NaN as their difference.
    gap = prim.where(prim.eq(a, b), 0.0, -prim.abs(a - b))
    return _C.cast(prim.maximum(a, b) + prim.log1p(prim.exp(gap)), _C.result_type(input, other))


@with_out
def xlogy(input: Operand, other: Tensor) -> Tensor:
    """input * log(other), and 0 where `input` is 0."""
    y = without_partial(other)
    is_singular = ((y <= 0) | prim.isinf(y)) & (input == 0)
    return prim.log(prim.where(is_singular, 1.0, y)) * input


@with_out
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """log(x / (1 - x)), where x is first brought into [eps, 1 - eps]."""
    check_tensor("logit", input)
    dtype = _C.result_type(input, 1.0)
    x = widened(_C.cast(without_partial(input), dtype))
    if eps is not None:
        x = clamp(x, eps, 1 - eps)
    return _C.cast(prim.log(x / (1 - x)), dtype)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|."""
    if not autocast.dtypes_agree(input, other):
        raise RuntimeError(f"isclose: the dtypes differ: {input.dtype} and {other.dtype}")
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: tolerances cannot be negative: rtol={rtol}, atol={atol}")
    a, b = without_partial(input.detach()), without_partial(other.detach())
    close = prim.eq(a, b)
    if not a.dtype.is_floating_point:
        a, b = _C.cast(a, _C.dtype.float64), _C.cast(b, _C.dtype.float64)
    distance = prim.abs(a - b)
    close = close | (isfinite(distance) & (distance <= prim.abs(b) * rtol + atol))
    return close | (prim.isnan(a) & prim.isnan(b)) if equal_nan else close


def _all_true(flags: Tensor) -> bool:
    return not flags.numel() or bool(item(prim.amin(flags, axes=range(flags.ndim))))


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether all elements are `isclose`."""
    return _all_true(isclose(input, other, rtol, atol, equal_nan))


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the tensors have the same shape and the same elements."""
    return input.shape == other.shape and _all_true(prim.eq(input, other))


absolute, negative, multiply = published.abs, published.neg, published.mul
subtract, divide, true_divide, clip = sub, div, div, clamp
arcsin, arccos, arctan = published.asin, published.acos, published.atan
arcsinh, arccosh, arctanh = published.asinh, published.acosh, published.atanh
not_equal, less, less_equal = published.ne, published.lt, published.le
greater, greater_equal = published.gt, published.ge
