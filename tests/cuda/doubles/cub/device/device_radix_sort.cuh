#pragma once

// What kernels/cuda/ uses of CUB's radix sort.

#include <algorithm>
#include <cstring>

#include "cuda/doubles/device_code.h"
#include "cuda/doubles/runtime.h"

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}

  T* d_buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  /// As with CUB, each pass over 8 bits moves the pairs to the other buffer.
  static cudaError_t SortPairs(void* memory, size_t& bytes, DoubleBuffer<uint64_t>& keys,
                               DoubleBuffer<int64_t>& values, int64_t count, int first_bit,
                               int end_bit, cudaStream_t stream) {
    constexpr size_t kBytes = 257 * sizeof(int64_t);
    if (memory == nullptr) bytes = kBytes;
    if (bytes < kBytes || first_bit < 0 || first_bit > end_bit || end_bit > 64)
      return cudaErrorInvalidValue;
    for (int bit = first_bit; memory != nullptr && bit < end_bit; bit += 8) {
      const uint64_t mask = (1U << std::min(8, end_bit - bit)) - 1;
      plait::doubles::enqueue(stream, [=] {
        const uint64_t* from = keys.d_buffers[keys.selector];
        auto* const starts = static_cast<int64_t*>(std::memset(memory, 0, kBytes));
        for (int64_t i = 0; i < count; ++i) ++starts[(from[i] >> bit & mask) + 1];
        for (int digit = 0; digit < 256; ++digit) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < count; ++i) {
          const int64_t place = starts[from[i] >> bit & mask]++;
          keys.d_buffers[1 - keys.selector][place] = from[i];
          values.d_buffers[1 - values.selector][place] = values.d_buffers[values.selector][i];
        }
      });
      keys.selector ^= 1;
      values.selector ^= 1;
    }
    return cudaSuccess;
  }
};

}  // namespace cub
