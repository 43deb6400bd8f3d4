// A long reduction is cut into pieces whose size depends on the shape alone, and their results are
// reduced in turn. So a result repeats exactly, which it would not with atomic additions.

#include "kernels/cuda/columns.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/scratch.h"
#include "kernels/reducing.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

/// A reduction other than kLogSumExp.
template <class T>
struct Fold {
  Fold(Reduction reduction, DType dtype)
      : reduction(reduction), start(number_as<T>(identity(reduction, dtype))) {}

  __device__ T operator()(T a, T b) const {
    if (reduction == Reduction::kSum) return a + b;
    if (reduction == Reduction::kProduct) return a * b;
    return reduction == Reduction::kMin ? minimum(a, b) : maximum(a, b);
  }
  template <int N>
  __device__ Pack<T, N> operator()(const Pack<T, N>& a, const Pack<T, N>& b) const {
    if (reduction == Reduction::kSum) return each([](T x, T y) { return x + y; }, a, b);
    return each(*this, a, b);
  }

  Reduction reduction;
  T start;
};

/// Dense rows of `count` elements, each in pieces of `size`.
template <class S>
struct Pieces {
  Pieces(const S* data, int64_t rows, int64_t count)
      : data(data),
        count(count),
        each_row(divide_up(count, kMaxTeamSize * Columns<S>::kRowsEach * kPackSize<S>)),
        size(divide_up(count, each_row.value() * kPackSize<S>) * kPackSize<S>),
        total(rows * each_row.value()) {}

  __device__ Row<S> operator[](int64_t task) const {
    const auto [row, piece] = each_row.divide(task);
    return {data + row * count + piece * size, std::min(size, count - piece * size)};
  }

  const S* data;
  int64_t count;
  Divisor each_row;
  int64_t size, total;
};

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    fold_rows(Pieces<S> pieces, Fold<T> fold, bool squares, Elements out) {
  each_team_row(pieces.total, [&](int64_t task, bool is_real) {
    const Row<S> row = pieces[task];
    auto totals = Values<S>::of(fold.start);
    for (int64_t column : row.packs()) {
      Values<S> values = row.load(column, fold.start);
      if (squares) values = each([](T x) { return x * x; }, values);
      totals = fold(totals, values);
    }
    const T total = team_join(pack_join(totals, fold), fold);
    if (is_real && threadIdx.x == 0) out.set(task, total);
  });
}

template <class S>
__global__ void __launch_bounds__(kMaxTeamSize) log_sum_rows(Pieces<S> pieces, Elements out) {
  each_team_row(pieces.total, [&](int64_t task, bool is_real) {
    const Row<S> row = pieces[task];
    const auto peak = row.peak(), shift = std::isinf(peak) ? 0 : peak;
    const auto total = row.exp_sum(shift);
    if (is_real && threadIdx.x == 0) out.set(task, shift + log(total));
  });
}

template <class S, class T = Computed<S>>
__global__ void fold_columns(const S* x, Columns<S> columns, Fold<T> fold, Elements out) {
  const int64_t width = columns.inner;
  columns.each_task([&](Range rows, int64_t column, int64_t result_row) {
    auto totals = Values<S>::of(fold.start);
    for (int64_t row : rows) totals = fold(totals, load_pack(x + row * width, column, width));
    totals = column_join(totals, fold);
    if (threadIdx.y != 0) return;
    with_stored_type(out.dtype, [&]<class To>() {
      if constexpr (std::is_same_v<To, T> || (std::is_class_v<To> && std::is_same_v<T, float>)) {
        PLAIT_UNROLL
        for (int i = 0; i < kPackSize<S>; ++i) {
          if (column + i >= width) continue;
          reinterpret_cast<To*>(out.data)[result_row * width + column + i] = cast<To>(totals[i]);
        }
      }
    });
  });
}

struct Slab {
  int64_t outer, count, inner;
};

/// Reduces the middle axis of the dense `x`, or of its squares, into the dense `out`.
void reduce_slab(Stream& stream, Reduction reduction, const View& x, const Slab& slab,
                 const View& out, bool squares = false) {
  if (reduction == Reduction::kLogSumExp && slab.inner > 1) {
    const Input rows(
        stream, as_rows(View::dense(x.data, x.dtype, {slab.outer, slab.count, slab.inner}), 1));
    return reduce_slab(stream, reduction, rows.view(), {slab.outer * slab.inner, slab.count, 1},
                       out);
  }
  with_taken_type(x.dtype, [&]<class S>() {
    using T = Computed<S>;
    const auto in_pieces = [&](int64_t pieces, const auto& start) {
      if (pieces == 1) return start(out);
      const Scratch<T> memory(stream, slab.outer * pieces * slab.inner);
      const View partial = memory.view({slab.outer, pieces, slab.inner});
      start(partial);
      reduce_slab(stream, reduction, partial, {slab.outer, pieces, slab.inner}, out);
    };
    const Fold<T> fold(reduction, x.dtype);
    if (slab.inner > 1) {
      const Columns<S> columns(slab.outer, slab.count, slab.inner);
      return in_pieces(columns.pieces.value(), [&](const View& results) {
        launch(stream, columns.grid(), fold_columns<S>, x.as<S>(), columns, fold, results);
      });
    }
    const Pieces<S> pieces(x.as<S>(), slab.outer, slab.count);
    in_pieces(pieces.each_row.value(), [&](const View& results) {
      const Grid grid = row_grid<S>(pieces.total, pieces.size);
      if constexpr (!std::is_integral_v<S>) {
        if (reduction == Reduction::kLogSumExp) {
          return launch(stream, grid, log_sum_rows<S>, pieces, results);
        }
      }
      launch(stream, grid, fold_rows<S>, pieces, fold, squares, results);
    });
  });
}

/// Reduces the innermost run of reduced axes of the dense `x`, and then the others in turn.
void reduce_dense(Stream& stream, Reduction reduction, const View& x, const View& out) {
  const ReducedRun run(x.shape, out.shape);
  const Slab slab{run.outer, run.count, run.inner};
  if (run.rest == out.shape) return reduce_slab(stream, reduction, x, slab, out);
  const DType type = compute_type(x.dtype);
  const ScratchBytes memory(stream, run.rest.product() * size_of(type));
  const View partial = View::dense(memory.data(), type, run.rest);
  reduce_slab(stream, reduction, x, slab, partial);
  reduce_dense(stream, reduction, partial, out);
}

}  // namespace
}  // namespace cuda

void cuda::reduce(Stream& stream, Reduction reduction, const View& x, const View& out) {
  if (x.numel() == 0) return cuda::fill(stream, identity(reduction, out.dtype), out);
  if (x.shape == out.shape) return cuda::copy(stream, x, out);
  // In memory order, a transposed tensor is dense and needs no copy.
  const Dims order = memory_order(x);
  const Input source(stream, x.permuted(order), taken_type(x.dtype));
  const StandIn target(stream, out.permuted(order), taken_type(out.dtype));
  reduce_dense(stream, reduction, source.view(), target.view());
  target.write();
}

void cuda::square_sum(Stream& stream, const View& x, const View& out) {
  if (x.numel() == 0) return cuda::fill(stream, 0, out);
  const Input source(stream, x.permuted(memory_order(x)));
  reduce_slab(stream, Reduction::kSum, source.view(), {1, x.numel(), 1}, out, true);
}

}  // namespace plait::kernels
