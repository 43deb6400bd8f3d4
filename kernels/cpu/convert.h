#pragma once

#include <cstddef>

#include "kernels/numbers.h"

namespace plait::kernels {

/// How many elements are converted at a time: few enough to stay in the first-level cache.
inline constexpr int64_t kChunk = 1024;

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
