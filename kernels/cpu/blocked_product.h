#pragma once

#include <algorithm>
#include <functional>

#include "kernels/cpu/gemm.h"
#include "kernels/walk.h"

namespace plait::kernels {

/// The size of the fewest even pieces of `count` that are whole units and no larger than `most`.
constexpr int64_t even_piece(int64_t count, int64_t most, int64_t unit) {
  const int64_t pieces = divide_up(count, std::max(most / unit, int64_t{1}) * unit);
  return divide_up(divide_up(count, pieces), unit) * unit;
}

/// A block of a matrix.
struct Extent {
  int64_t row, column, rows, columns;
};

/// Writes a block of a matrix to dense rows that are `stride` elements apart.
template <class T>
using BlockSource = std::function<void(const Extent& block, T* out, int64_t stride)>;

template <class T>
void copy_block(const Matrix<T>& from, T* out, int64_t stride);

/// `gemm` for a `b` of `n` columns that is made a block at a time in the second-level cache, and
/// need never exist whole. The number of threads changes no bit of the result.
template <class T>
void multiply_in_blocks(const Matrix<T>& a, const BlockSource<T>& b, int64_t n, const T* start,
                        T* c);

/// The same with all of `b` at hand and on the calling thread, which suits a small product.
template <class T>
void multiply_directly(const Matrix<T>& a, const Matrix<T>& b, const T* start, T* c, int64_t c_row);

}  // namespace plait::kernels
