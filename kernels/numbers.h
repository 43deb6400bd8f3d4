#pragma once

// Arithmetic is compiled for float, double and int64 alone. Other dtypes pass through those.

#include <type_traits>

#include "core/dtype.h"
#include "kernels/half.h"
#include "kernels/host_device.h"

namespace plait::kernels {

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>      ? DType::kFloat32
                                  : std::is_same_v<T, double>   ? DType::kFloat64
                                  : std::is_same_v<T, Float16>  ? DType::kFloat16
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                  : std::is_same_v<T, bool>     ? DType::kBool
                                                                : DType::kInt64;

/// The dtype in which values of `dtype` are computed.
constexpr DType compute_type(DType dtype) {
  return is_floating(dtype) ? statistics_type(dtype) : DType::kInt64;
}

/// Calls `body.operator()<T>()` with the compute type of a floating `dtype`.
template <class Body>
void with_floating_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body.template operator()<double>();
  body.template operator()<float>();
}

/// The same for any `dtype`.
template <class Body>
void with_compute_type(DType dtype, const Body& body) {
  if (is_floating(dtype)) return with_floating_type(dtype, body);
  body.template operator()<int64_t>();
}

/// Calls `body.operator()<Word>()` with an unsigned type as wide as `dtype`, for moving values.
template <class Body>
void with_word_type(DType dtype, const Body& body) {
  if (size_of(dtype) == 4) return body.template operator()<uint32_t>();
  if (size_of(dtype) == 8) return body.template operator()<uint64_t>();
  if (size_of(dtype) == 2) return body.template operator()<uint16_t>();
  body.template operator()<uint8_t>();
}

/// Calls `body.operator()<S>()` with the type that `dtype` is stored as.
template <class Body>
PLAIT_HOST_DEVICE void with_stored_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kBool:
      return body.template operator()<bool>();
    case DType::kUInt8:
      return body.template operator()<uint8_t>();
    case DType::kInt8:
      return body.template operator()<int8_t>();
    case DType::kInt16:
      return body.template operator()<int16_t>();
    case DType::kInt32:
      return body.template operator()<int32_t>();
    case DType::kInt64:
      return body.template operator()<int64_t>();
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat64:
      return body.template operator()<double>();
  }
}

/// Converts as a cast in PyTorch does.
template <class To, class From>
PLAIT_HOST_DEVICE To cast(From value) {
  if constexpr (std::is_class_v<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_class_v<From>) {
    return cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return static_cast<To>(Scalar(double{value}).as_int());  // a plain cast may be undefined
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
  }
}

/// A scalar in a compute type.
template <class T>
constexpr T number_as(Scalar value) {
  return std::is_integral_v<T> ? T(value.as_int()) : T(value.as_double());
}

/// Eight bytes of elements of `dtype` that each hold `value`.
uint64_t repeated_bits(Scalar value, DType dtype);

}  // namespace plait::kernels
