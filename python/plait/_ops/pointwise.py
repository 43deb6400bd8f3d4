"""Elementwise functions. Operands broadcast and promote as in PyTorch, and may be numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, TypeAlias

from plait import _C, _autocast
from plait._dtypes import check_fits, finfo
from plait._ops import primitives as prim
from plait._ops.aliases import with_out
from plait._ops.arguments import Number, Operand, check_floating, check_tensor, deliver, widened
from plait._ops.conversion import item
from plait._ops.layouts import without_partial

if TYPE_CHECKING:
    from plait._tensor import Tensor

__all__ = [
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "addcdiv",
    "addcmul",
    "allclose",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "cos",
    "cosh",
    "div",
    "divide",
    "eq",
    "equal",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "fmod",
    "frac",
    "ge",
    "greater",
    "greater_equal",
    "gt",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "le",
    "lerp",
    "less",
    "less_equal",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "lt",
    "masked_fill",
    "maximum",
    "minimum",
    "mul",
    "multiply",
    "nan_to_num",
    "ne",
    "neg",
    "negative",
    "not_equal",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "rsub",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "sub",
    "subtract",
    "tan",
    "tanh",
    "true_divide",
    "trunc",
    "xlogy",
]  # fmt: skip

Function: TypeAlias = "Callable[Concatenate[Tensor, ...], Tensor]"
# Either operand may be a number.
Binary: TypeAlias = "Callable[..., Tensor]"


def _unary(name: str, doc: str) -> Function:
    primitive = _C.op(name)

    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return primitive(input, out=out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _binary(name: str, doc: str) -> Binary:
    primitive = _C.op(name)

    def function(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        return primitive(input, other, out=out)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


abs: Function = _unary("abs", "The absolute value.")
neg: Function = _unary("neg", "The negative.")
floor: Function = _unary("floor", "The nearest whole number below.")
ceil: Function = _unary("ceil", "The nearest whole number above.")
trunc: Function = _unary("trunc", "The nearest whole number towards zero.")
exp: Function = _unary("exp", "e to the power of each element.")
exp2: Function = _unary("exp2", "2 to the power of each element.")
expm1: Function = _unary("expm1", "exp(x) - 1, exact near zero.")
log: Function = _unary("log", "The natural logarithm.")
log2: Function = _unary("log2", "The logarithm to base 2.")
log10: Function = _unary("log10", "The logarithm to base 10.")
log1p: Function = _unary("log1p", "log(1 + x), exact near zero.")
sqrt: Function = _unary("sqrt", "The square root.")
rsqrt: Function = _unary("rsqrt", "1 / sqrt(x).")
reciprocal: Function = _unary("reciprocal", "1 / x.")
sin: Function = _unary("sin", "The sine.")
cos: Function = _unary("cos", "The cosine.")
tan: Function = _unary("tan", "The tangent.")
asin: Function = _unary("asin", "The inverse sine.")
acos: Function = _unary("acos", "The inverse cosine.")
atan: Function = _unary("atan", "The inverse tangent.")
sinh: Function = _unary("sinh", "The hyperbolic sine.")
cosh: Function = _unary("cosh", "The hyperbolic cosine.")
tanh: Function = _unary("tanh", "The hyperbolic tangent.")
asinh: Function = _unary("asinh", "The inverse hyperbolic sine.")
acosh: Function = _unary("acosh", "The inverse hyperbolic cosine.")
atanh: Function = _unary("atanh", "The inverse hyperbolic tangent.")
erf: Function = _unary("erf", "The error function.")
erfc: Function = _unary("erfc", "1 - erf(x), exact for large x.")
erfinv: Function = _unary("erfinv", "The inverse error function.")
lgamma: Function = _unary("lgamma", "The logarithm of the absolute value of the gamma function.")
sigmoid: Function = _unary("sigmoid", "1 / (1 + exp(-x)).")
isnan: Function = _unary("isnan", "Whether each element is NaN.")
isinf: Function = _unary("isinf", "Whether each element is infinite.")
bitwise_not: Function = _unary("bitwise_not", "The complement of each integer or bool.")

mul: Binary = _binary("mul", "The product.")
floor_divide: Binary = _binary("floor_divide", "The quotient, rounded down.")
remainder: Binary = _binary("remainder", "The remainder, with the sign of the divisor.")
fmod: Binary = _binary("fmod", "The remainder, with the sign of the dividend.")
maximum: Binary = _binary("maximum", "The larger of each pair.")
minimum: Binary = _binary("minimum", "The smaller of each pair.")
atan2: Binary = _binary("atan2", "The angle of the point (other, input).")
eq: Binary = _binary("eq", "input == other.")
ne: Binary = _binary("ne", "input != other.")
lt: Binary = _binary("lt", "input < other.")
le: Binary = _binary("le", "input <= other.")
gt: Binary = _binary("gt", "input > other.")
ge: Binary = _binary("ge", "input >= other.")
bitwise_and: Binary = _binary("bitwise_and", "input & other.")
bitwise_or: Binary = _binary("bitwise_or", "input | other.")
bitwise_xor: Binary = _binary("bitwise_xor", "input ^ other.")
bitwise_left_shift: Binary = _binary("bitwise_left_shift", "input << other.")
bitwise_right_shift: Binary = _binary("bitwise_right_shift", "input >> other.")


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


_DIVISIONS = {None: prim.div, "trunc": prim.trunc_divide, "floor": prim.floor_divide}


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
    if not _autocast.dtypes_agree(end, input):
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
    if not _autocast.dtypes_agree(input, other):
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


absolute, negative = abs, neg
multiply, subtract, divide, true_divide = mul, sub, div, div
arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh
not_equal, less, less_equal, greater, greater_equal = ne, lt, le, gt, ge
clip = clamp
