#pragma once

// Arithmetic is compiled for float, double and int64 alone. Other dtypes pass through those.

#include <cstddef>
#include <type_traits>

#include "core/dtype.h"

namespace plait::kernels {

/// How many elements are converted at a time: few enough to stay in the first-level cache.
inline constexpr int64_t kChunk = 1024;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, double> ? DType::kFloat64
                                  : std::is_same_v<T, bool>   ? DType::kBool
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

/// Elements that lie `step` bytes apart. They need not be aligned.
template <class Byte>
struct Spaced {
  Byte* data;
  DType dtype;
  int64_t step = size_of(dtype);
};

/// Copies `count` elements, converting them as a cast in PyTorch does.
void convert(Spaced<const void> from, Spaced<void> to, int64_t count);

/// `count` dense elements of `dtype` as T: themselves, or a copy in `buffer`.
template <class T>
const T* values_as(const std::byte* data, DType dtype, int64_t count, T* buffer) {
  if (dtype == kDTypeOf<T>) return reinterpret_cast<const T*>(data);
  convert({data, dtype}, {buffer, kDTypeOf<T>}, count);
  return buffer;
}

}  // namespace plait::kernels
