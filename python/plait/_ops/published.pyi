# `make format` generates this from ops/elementwise.cpp, with scripts/stub.py.
# ruff: noqa
# fmt: off

from collections.abc import Callable
from typing import Any, ClassVar, Concatenate

from plait._C import TensorBase
from plait._ops.arguments import Operand
from plait._tensor import Tensor

__all__ = ['neg', 'mul', 'floor_divide', 'remainder', 'fmod', 'maximum', 'minimum', 'atan2', 'abs', 'floor', 'ceil', 'trunc', 'exp', 'exp2', 'expm1', 'log', 'log2', 'log10', 'log1p', 'sqrt', 'rsqrt', 'reciprocal', 'sin', 'cos', 'tan', 'asin', 'acos', 'atan', 'sinh', 'cosh', 'asinh', 'acosh', 'atanh', 'erf', 'erfc', 'erfinv', 'lgamma', 'sigmoid', 'tanh', 'eq', 'ne', 'lt', 'le', 'gt', 'ge', 'isnan', 'isinf', 'bitwise_not', 'bitwise_and', 'bitwise_or', 'bitwise_xor', 'bitwise_left_shift', 'bitwise_right_shift']

def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The negative."""
def mul(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The product."""
def floor_divide(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The quotient, rounded down."""
def remainder(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The remainder, with the sign of the divisor."""
def fmod(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The remainder, with the sign of the dividend."""
def maximum(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The larger of each pair."""
def minimum(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The smaller of each pair."""
def atan2(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """The angle of the point (other, input)."""
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The absolute value."""
def floor(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The nearest whole number below."""
def ceil(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The nearest whole number above."""
def trunc(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The nearest whole number towards zero."""
def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor: """e to the power of each element."""
def exp2(input: Tensor, *, out: Tensor | None = None) -> Tensor: """2 to the power of each element."""
def expm1(input: Tensor, *, out: Tensor | None = None) -> Tensor: """exp(x) - 1, exact near zero."""
def log(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The natural logarithm."""
def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The logarithm to base 2."""
def log10(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The logarithm to base 10."""
def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor: """log(1 + x), exact near zero."""
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The square root."""
def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor: """1 / sqrt(x)."""
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor: """1 / x."""
def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The sine."""
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The cosine."""
def tan(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The tangent."""
def asin(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse sine."""
def acos(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse cosine."""
def atan(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse tangent."""
def sinh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The hyperbolic sine."""
def cosh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The hyperbolic cosine."""
def asinh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse hyperbolic sine."""
def acosh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse hyperbolic cosine."""
def atanh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse hyperbolic tangent."""
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The error function."""
def erfc(input: Tensor, *, out: Tensor | None = None) -> Tensor: """1 - erf(x), exact for large x."""
def erfinv(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The inverse error function."""
def lgamma(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The logarithm of the absolute value of the gamma function."""
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor: """1 / (1 + exp(-x))."""
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The hyperbolic tangent."""
def eq(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input == other."""
def ne(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input != other."""
def lt(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input < other."""
def le(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input <= other."""
def gt(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input > other."""
def ge(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input >= other."""
def isnan(input: Tensor, *, out: Tensor | None = None) -> Tensor: """Whether each element is NaN."""
def isinf(input: Tensor, *, out: Tensor | None = None) -> Tensor: """Whether each element is infinite."""
def bitwise_not(input: Tensor, *, out: Tensor | None = None) -> Tensor: """The complement of each integer or bool."""
def bitwise_and(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input & other."""
def bitwise_or(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input | other."""
def bitwise_xor(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input ^ other."""
def bitwise_left_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input << other."""
def bitwise_right_shift(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor: """input >> other."""

_InPlace = Callable[Concatenate[Any, ...], Tensor]

class Methods(TensorBase):
    neg = neg; mul = mul; floor_divide = floor_divide; remainder = remainder; fmod = fmod; maximum = maximum; minimum = minimum; atan2 = atan2; abs = abs; floor = floor; ceil = ceil; trunc = trunc; exp = exp; exp2 = exp2; expm1 = expm1; log = log; log2 = log2; log10 = log10; log1p = log1p; sqrt = sqrt; rsqrt = rsqrt; reciprocal = reciprocal; sin = sin; cos = cos; tan = tan; asin = asin; acos = acos; atan = atan; sinh = sinh; cosh = cosh; asinh = asinh; acosh = acosh; atanh = atanh; erf = erf; erfc = erfc; erfinv = erfinv; lgamma = lgamma; sigmoid = sigmoid; tanh = tanh; eq = eq; ne = ne; lt = lt; le = le; gt = gt; ge = ge; isnan = isnan; isinf = isinf; bitwise_not = bitwise_not; bitwise_and = bitwise_and; bitwise_or = bitwise_or; bitwise_xor = bitwise_xor; bitwise_left_shift = bitwise_left_shift; bitwise_right_shift = bitwise_right_shift
    neg_: ClassVar[_InPlace]; mul_: ClassVar[_InPlace]; floor_divide_: ClassVar[_InPlace]; remainder_: ClassVar[_InPlace]; fmod_: ClassVar[_InPlace]; atan2_: ClassVar[_InPlace]; abs_: ClassVar[_InPlace]; floor_: ClassVar[_InPlace]; ceil_: ClassVar[_InPlace]; trunc_: ClassVar[_InPlace]; exp_: ClassVar[_InPlace]; exp2_: ClassVar[_InPlace]; expm1_: ClassVar[_InPlace]; log_: ClassVar[_InPlace]; log2_: ClassVar[_InPlace]; log10_: ClassVar[_InPlace]; log1p_: ClassVar[_InPlace]; sqrt_: ClassVar[_InPlace]; rsqrt_: ClassVar[_InPlace]; reciprocal_: ClassVar[_InPlace]; sin_: ClassVar[_InPlace]; cos_: ClassVar[_InPlace]; tan_: ClassVar[_InPlace]; asin_: ClassVar[_InPlace]; acos_: ClassVar[_InPlace]; atan_: ClassVar[_InPlace]; sinh_: ClassVar[_InPlace]; cosh_: ClassVar[_InPlace]; asinh_: ClassVar[_InPlace]; acosh_: ClassVar[_InPlace]; atanh_: ClassVar[_InPlace]; erf_: ClassVar[_InPlace]; erfc_: ClassVar[_InPlace]; erfinv_: ClassVar[_InPlace]; lgamma_: ClassVar[_InPlace]; sigmoid_: ClassVar[_InPlace]; tanh_: ClassVar[_InPlace]; eq_: ClassVar[_InPlace]; ne_: ClassVar[_InPlace]; lt_: ClassVar[_InPlace]; le_: ClassVar[_InPlace]; gt_: ClassVar[_InPlace]; ge_: ClassVar[_InPlace]; bitwise_not_: ClassVar[_InPlace]; bitwise_and_: ClassVar[_InPlace]; bitwise_or_: ClassVar[_InPlace]; bitwise_xor_: ClassVar[_InPlace]; bitwise_left_shift_: ClassVar[_InPlace]; bitwise_right_shift_: ClassVar[_InPlace]
