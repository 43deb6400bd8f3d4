#include "kernels/cpu/gemm.h"

#include <dnnl.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "core/error.h"
#include "kernels/cpu/dense.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd.h"

namespace plait::kernels {
namespace {

/// Up to this many multiplications, a call of oneDNN costs more than it saves.
constexpr int64_t kSmallProduct = int64_t{1} << 18;

template <class T>
bool has_dense_rows(const Matrix<T>& x) {
  return x.column_stride == 1 || x.columns == 1;
}

template <class T>
Matrix<T> packed(const Matrix<T>& x, T* buffer) {
  if (sizeof(T) == 4 && x.row_stride == 1 && x.rows * x.columns <= 4096) {
    simd().transpose(reinterpret_cast<const std::byte*>(x.data), x.column_stride * 4,
                     reinterpret_cast<std::byte*>(buffer), x.columns * 4, x.columns, x.rows);
  } else {
    const Dims shape{x.rows, x.columns};
    auto* data = reinterpret_cast<std::byte*>(const_cast<T*>(x.data));
    copy_now({data, kDTypeOf<T>, shape, {x.row_stride, x.column_stride}},
             View::dense(buffer, kDTypeOf<T>, shape));
  }
  return Matrix<T>::dense(buffer, x.rows, x.columns);
}

void multiply_integers(const DirectProduct<int64_t>& p) {
  for (int64_t i = 0; i < p.m; ++i) {
    int64_t* row = p.c + i * p.c_row;
    for (int64_t j = 0; j < p.n; ++j) row[j] = p.start ? p.start[i * p.start_row + j] : 0;
    for (int64_t step = 0; step < p.k; ++step) {
      const int64_t left = p.a[i * p.a_row + step * p.a_column];
      for (int64_t j = 0; j < p.n; ++j) row[j] += left * p.b[step * p.b_row + j];
    }
  }
}

template <class T>
void multiply_directly(const Matrix<T>& a, Matrix<T> b, const T* start, T* c, int64_t c_row) {
  const Scratch<T> buffer(has_dense_rows(b) ? 0 : b.rows * b.columns);
  if (!has_dense_rows(b)) b = packed(b, buffer.data());
  const DirectProduct<T> product{
      a.rows, b.columns,    a.columns, a.data, a.row_stride, a.column_stride,
      b.data, b.row_stride, c,         c_row,  start,        start == c ? c_row : 0};
  if constexpr (std::is_integral_v<T>) {
    multiply_integers(product);
  } else {
    simd().of<T>().multiply(product);
  }
}

/// For the types that oneDNN lacks: blocks that fit in the second-level cache.
template <class T>
void multiply_in_blocks(const Matrix<T>& a, const Matrix<T>& b, const T* start, T* c) {
  constexpr int64_t kRows = 128, kColumns = 96, kDepth = 128;
  const int64_t m = a.rows, n = b.columns, k = a.columns, across = divide_up(n, kColumns);
  parallel_for(divide_up(m, kRows) * across, kRows * k, [&](int64_t first, int64_t last) {
    for (int64_t block = first; block < last; ++block) {
      const int64_t row = block / across * kRows, column = block % across * kColumns;
      T* const target = c + row * n + column;
      const T* sums = start == c ? target : start != nullptr ? start + column : nullptr;
      for (int64_t step = 0; step < k; step += kDepth, sums = target) {
        const int64_t depth = std::min(kDepth, k - step);
        multiply_directly(a.block(row, step, std::min(kRows, m - row), depth),
                          b.block(step, column, depth, std::min(kColumns, n - column)), sums,
                          target, n);
      }
    }
  });
}

/// A few rows against a transposed `b` that is too large for the cache, as when a language model's
/// head gets one token. Reading `b` once and in order is then twice as fast as oneDNN.
template <class T>
bool suits_dots(const Matrix<T>& a, const Matrix<T>& b) {
  return a.rows <= 4 && a.column_stride == 1 && b.row_stride == 1 && b.rows >= 128 &&
         b.rows * b.columns >= 1 << 20;
}

template <class T>
void multiply_by_dots(const Matrix<T>& a, const Matrix<T>& b, const T* start, T* c) {
  const auto dot = simd().of<T>().dot;
  const int64_t n = b.columns, start_row = start == c ? n : 0;
  parallel_for(n, a.rows * a.columns / 4, [&](int64_t first, int64_t last) {
    for (int64_t j = first; j < last; ++j) {
      for (int64_t i = 0; i < a.rows; ++i) {
        const double sum = dot(a.data + i * a.row_stride, b.data + j * b.column_stride, a.columns);
        c[i * n + j] = static_cast<T>(start != nullptr ? sum + start[i * start_row + j] : sum);
      }
    }
  });
}

/// A matrix as BLAS takes it: dense rows or dense columns that do not overlap, or else a copy.
class BlasOperand {
 public:
  explicit BlasOperand(const Matrix<float>& x)
      : buffer_(fits(x) || fits(x.transposed()) ? 0 : x.rows * x.columns) {
    Matrix<float> stored = x;
    if (!fits(x)) {
      transpose = fits(x.transposed()) ? 'T' : 'N';
      stored = transpose == 'T' ? x.transposed() : packed(x, buffer_.data());
    }
    data = stored.data;
    stride = stored.rows == 1 ? stored.columns : stored.row_stride;
  }

  char transpose = 'N';
  const float* data;
  int64_t stride;

 private:
  static bool fits(const Matrix<float>& x) {
    return has_dense_rows(x) && (x.rows == 1 || x.row_stride >= x.columns);
  }
  Scratch<float> buffer_;
};

/// dnnl_sgemm takes megabytes from posix_memalign on each call. glibc often cannot reuse that block
/// for the next one and extends the heap instead, which would leave tens of them resident.
void trim_if_heap_grew(uintptr_t end_before) {
  static std::atomic<uintptr_t> highest;
  const auto end = reinterpret_cast<uintptr_t>(sbrk(0));
  if (end <= std::max(end_before, highest.load())) return;
  highest = end;
  malloc_trim(0);
}

/// dnnl_sgemm is as fast as the matmul primitive, which takes 0.2 to 2 ms to make for each shape.
void multiply_with_library(const Matrix<float>& a, const Matrix<float>& b, const float* start,
                           float* c) {
  const int64_t m = a.rows, n = b.columns;
  if (start != nullptr && start != c) {
    parallel_for(m, n, [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) std::memcpy(c + row * n, start, n * 4);
    });
  }
  const BlasOperand left(a), right(b);
  const LibraryThreads threads;
  const auto heap_end = reinterpret_cast<uintptr_t>(sbrk(0));
  const dnnl_status_t status =
      dnnl_sgemm(left.transpose, right.transpose, m, n, a.columns, 1, left.data, left.stride,
                 right.data, right.stride, start != nullptr ? 1 : 0, c, n);
  trim_if_heap_grew(heap_end);
  if (status != dnnl_success) {
    fail("matmul: oneDNN failed with status {} on ({}, {}) x ({}, {})", static_cast<int>(status), m,
         a.columns, a.columns, n);
  }
}

}  // namespace

template <class T>
void gemm(const Matrix<T>& a, const Matrix<T>& b, const T* start, T* c) {
  if (a.rows == 0 || b.columns == 0) return;
  if constexpr (std::is_floating_point_v<T>) {
    if (suits_dots(a, b)) return multiply_by_dots(a, b, start, c);
  }
  // Transposing `b` costs about as much as multiplying 16 rows by it.
  const int64_t rows = has_dense_rows(b) ? a.rows : a.rows + 16;
  if (rows * b.rows * b.columns <= kSmallProduct)
    return multiply_directly(a, b, start, c, b.columns);
  if constexpr (std::is_same_v<T, float>) {
    multiply_with_library(a, b, start, c);
  } else {
    multiply_in_blocks(a, b, start, c);
  }
}

template void gemm(const Matrix<float>&, const Matrix<float>&, const float*, float*);
template void gemm(const Matrix<double>&, const Matrix<double>&, const double*, double*);
template void gemm(const Matrix<int64_t>&, const Matrix<int64_t>&, const int64_t*, int64_t*);

}  // namespace plait::kernels
