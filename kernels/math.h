#pragma once

// Scalar arithmetic for every device. A vector type overloads the same names.

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

#include "core/error.h"
#include "kernels/host_device.h"

namespace plait::kernels {

// NOLINTBEGIN(misc-unused-using-decls): functions-inl.h calls these on scalars and vectors alike
using std::abs;
using std::erf;
using std::exp;
using std::fma;
using std::log;
using std::sqrt;
using std::tanh;
// NOLINTEND(misc-unused-using-decls)

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <Number T>
PLAIT_HOST_DEVICE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

/// NaN wins, and +0 beats -0, so the order of the operands does not matter.
template <Number T>
PLAIT_HOST_DEVICE T maximum(T a, T b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || std::isnan(a) ? a : b;
}

template <Number T>
PLAIT_HOST_DEVICE T minimum(T a, T b) {
  if (a == b) return std::signbit(a) ? a : b;
  return a < b || std::isnan(a) ? a : b;
}

/// exp(x) for x below 88. The vector form, which is faster for that, gives 0 below -87.
template <Number T>
PLAIT_HOST_DEVICE T bounded_exp(T x) {
  return std::exp(x);
}

/// The probability that a standard normal value is below x.
template <Number T>
PLAIT_HOST_DEVICE T normal_cdf(T x) {
  return std::erfc(x * T(-std::numbers::sqrt2 / 2)) / 2;
}

template <Number T>
PLAIT_HOST_DEVICE T log_add_exp(T a, T b) {
  const T high = maximum(a, b);
  return std::isinf(high) ? high : high + std::log1p(std::exp(minimum(a, b) - high));
}

inline constexpr const char* kZeroDivisor = "ZeroDivisionError: integer division or modulo by zero";

/// The processor traps on both of the cases that this sets apart.
PLAIT_HOST_DEVICE inline int64_t integer_quotient(int64_t a, int64_t b) {
#ifndef __CUDA_ARCH__  // a GPU cannot throw, so its kernel looks at the divisor first
  if (b == 0) fail("{}", kZeroDivisor);
#endif
  return b == -1 ? -a : a / b;
}

/// The remainder with the sign of `a`.
template <Number T>
PLAIT_HOST_DEVICE T truncated_remainder(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return a - integer_quotient(a, b) * b;
  } else {
    return std::fmod(a, b);
  }
}

/// The remainder with the sign of `b`.
template <Number T>
PLAIT_HOST_DEVICE T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <Number T>
PLAIT_HOST_DEVICE T truncated_quotient(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return integer_quotient(a, b);
  } else {
    return std::trunc(a / b);
  }
}

/// Python's `a // b`. floor(a / b) would be one too high where the division rounds up.
template <Number T>
PLAIT_HOST_DEVICE T floored_quotient(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T borrow = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (std::is_integral_v<T>) {
    return integer_quotient(a, b) - borrow;
  } else {
    if (b == 0) return a / b;
    const T quotient = (a - rest) / b - borrow;
    if (quotient == 0) return std::copysign(T(0), a / b);
    const T whole = std::floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  }
}

template <Number T>
PLAIT_HOST_DEVICE T power(T base, T exponent) {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
    T result = 1;
    for (; exponent != 0; exponent /= 2, base *= base) {
      if (exponent % 2 != 0) result *= base;
    }
    return result;
  } else {
    return exponent == 2 ? base * base : std::pow(base, exponent);
  }
}

PLAIT_HOST_DEVICE inline double log_gamma(double x) {
#ifdef __CUDA_ARCH__
  return lgamma(x);
#else
  int sign = 0;  // std::lgamma would write it to a global, from every thread
  return lgamma_r(x, &sign);
#endif
}

/// Winitzki's closed form, good to 0.2%, and then Halley's method.
PLAIT_HOST_DEVICE inline double inverse_erf(double y) {
  const double size = std::abs(y);
  if (size == 1) return y * kInfinity<double>;
  constexpr double kShape = 0.147;
  const double logarithm = std::log1p(-size * size);
  const double middle = 2 / (std::numbers::pi * kShape) + logarithm / 2;
  double x = std::sqrt(std::sqrt(middle * middle - logarithm / kShape) - middle);
  for (int round = 0; round < 3; ++round) {
    const double excess = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    const double step = excess / (2 * std::numbers::inv_sqrtpi * std::exp(-x * x));
    x -= step / (1 + x * step);
  }
  return std::copysign(x, y);
}

}  // namespace plait::kernels
