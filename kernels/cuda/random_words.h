#pragma once

#include "kernels/cuda/platform.h"
#include "kernels/distributions.h"

namespace plait::kernels::cuda {

/// The words of one random tensor.
struct RandomWords {
  RandomWords(Draw draw, Distribution distribution)
      : key(philox_key(draw, distribution)), offset(draw.offset) {}

  __device__ std::array<uint32_t, 4> block(int64_t number) const {
    return philox(key, offset, number);
  }

  /// The N words of the element at a row-major `index` of the whole tensor.
  template <int N>
  __device__ std::array<uint32_t, N> of(int64_t index) const {
    constexpr int kEachBlock = 4 / N;
    const std::array<uint32_t, 4> all = block(index / kEachBlock);
    std::array<uint32_t, N> words{};
    // Indexing by a variable would move the words from registers to memory.
    PLAIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i / N == index % kEachBlock) words[i % N] = all[i];
    }
    return words;
  }

  uint64_t key, offset;
};

}  // namespace plait::kernels::cuda
