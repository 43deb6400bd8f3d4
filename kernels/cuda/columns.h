#pragma once

// Sums down the columns of dense [outer, count, inner] elements. A block takes a band of columns
// in one piece of the rows: along x a thread has a pack of columns, and along y some of the rows.

#include <bit>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/strided.h"

namespace plait::kernels::cuda {

template <class S>
struct Columns {
  /// A thread adds so few in a chain, so the error does not grow with the count.
  static constexpr int64_t kRowsEach = 8;

  Columns(int64_t outer, int64_t count, int64_t inner) : outer(outer), count(count), inner(inner) {
    const auto power_of_two = [](int64_t least, int64_t high) {
      return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(least, 1, high)));
    };
    const int64_t packs = divide_up(inner, kPackSize<S>);
    // Eight packs make a line of the cache.
    depth = power_of_two(divide_up(count, kRowsEach), kBlockSize / power_of_two(packs, 8));
    lanes = power_of_two(packs, kBlockSize / depth);
    bands = divide_up(packs, lanes);
    pieces = divide_up(count, depth * kRowsEach);
  }

  constexpr int64_t task_count() const { return outer * pieces.value() * bands.value(); }
  Grid grid() const { return Grid::of_blocks(inner == 0 ? 0 : task_count(), {lanes, depth}); }

  /// Calls `body(rows, column, result_row)` for each of this block's tasks. The `rows` are this
  /// thread's, of all outer * count, and the results are [outer * pieces, inner].
  template <class Body>
  __device__ void each_task(const Body& body) const {
    for (int64_t task : block_range(task_count())) {
      const auto [result_row, band] = bands.divide(task);
      const auto [item, piece] = pieces.divide(result_row);
      const int64_t first = piece * depth * kRowsEach;
      const int64_t last = std::min(count, first + depth * kRowsEach);
      body(Range{item * count + first + threadIdx.y, item * count + last, depth},
           (band * lanes + threadIdx.x) * kPackSize<S>, result_row);
    }
  }

  int64_t outer, count, inner;
  unsigned lanes, depth;
  Divisor bands, pieces;
};

/// Joins the packs of a block's threads along y, as a balanced tree, for those whose y is 0.
template <class P, class Join>
__device__ P column_join(P pack, const Join& join) {
  __shared__ P packs[kBlockSize];
  const unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
  // A slot is written once and read in that round, so the rounds need only one barrier each.
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) packs[own] = pack;
    __syncthreads();
    if (threadIdx.y < half) pack = join(pack, packs[own + half * blockDim.x]);
  }
  if (blockDim.y > 1) __syncthreads();
  return pack;
}

}  // namespace plait::kernels::cuda
