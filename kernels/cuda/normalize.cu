// A team reads its row once for each sum that it needs. All but the first read hit the cache.

#include "kernels/cuda/columns.h"
#include "kernels/cuda/positions.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/scratch.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

/// A tensor as rows along its last axis.
struct Rows {
  explicit Rows(const View& x)
      : count(extent(x.shape, 0, x.ndim() - 1)), width(x.ndim() == 0 ? 1 : x.shape.back()) {}

  template <class S>
  Grid grid() const {
    return row_grid<S>(count, width);
  }
  /// Calls `body(row, offset, width)`. A team that has run out of rows gets a width of 0.
  template <class Body>
  __device__ void each_own(const Body& body) const {
    each_team_row(count,
                  [&](int64_t row, bool is_real) { body(row, row * width, is_real ? width : 0); });
  }

  int64_t count, width;
};

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    softmax_rows(Rows rows, bool logarithm, const S* x, S* out) {
  rows.each_own([&](int64_t, int64_t at, int64_t width) {
    const Row<S> row{x + at, width};
    const T peak = row.peak(), total = row.exp_sum(peak);
    const T share = logarithm ? log(total) : 1 / total;
    for (int64_t column : row.packs()) {
      const Values<S> values = row.load(column);
      store_pack(out + at, column, width,
                 logarithm ? each([&](T score) { return score - peak - share; }, values)
                           : each([&](T score) { return exp(score - peak) * share; }, values));
    }
  });
}

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    softmax_grad_rows(Rows rows, bool logarithm, const S* dy, const S* y, S* dx) {
  rows.each_own([&](int64_t, int64_t at, int64_t width) {
    const Row<S> grads{dy + at, width}, values{y + at, width};
    const T total = grads.sum([&](int64_t column) {
      const Values<S> grad = grads.load(column);
      return logarithm ? grad : each([](T g, T v) { return g * v; }, grad, values.load(column));
    });
    for (int64_t column : grads.packs()) {
      const Values<S> grad = grads.load(column), value = values.load(column);
      store_pack(dx + at, column, width,
                 logarithm ? each([&](T g, T v) { return fma(exp(v), -total, g); }, grad, value)
                           : each([&](T g, T v) { return v * (g - total); }, grad, value));
    }
  });
}

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    layer_norm_rows(Rows rows, const S* x, const S* weight, const S* bias, T epsilon, S* y,
                    T* means, T* rstds) {
  each_team_row(rows.count, [&](int64_t index, bool is_real) {
    const int64_t width = rows.width, at = index * width;
    const Row<S> row{x + at, width};
    const T mean = row.sum([&](int64_t column) { return row.load(column); }) / T(width);
    const T squares = row.sum([&](int64_t column) {
      return each([&](T value) { return (value - mean) * (value - mean); }, row.load(column, mean));
    });
    const T rstd = 1 / sqrt(squares / T(width) + epsilon);
    if (!is_real) return;
    if (threadIdx.x == 0) means[index] = mean, rstds[index] = rstd;
    for (int64_t column : row.packs()) {
      store_pack(
          y + at, column, width,
          each([&](T value, T w, T b) { return fma((value - mean) * rstd, w, b); },
               row.load(column), load_pack(weight, column, width), load_pack(bias, column, width)));
    }
  });
}

/// What both gradients of a layer norm read.
template <class S>
struct Normalised {
  using T = Computed<S>;

  __device__ Values<S> grads(int64_t row, int64_t column) const {
    return load_pack(dy + row * width, column, width);
  }
  /// The values as they were before the weight and the bias.
  __device__ Values<S> units(int64_t row, int64_t column) const {
    const T mean = means[row], rstd = rstds[row];
    return each([&](T value) { return (value - mean) * rstd; },
                load_pack(x + row * width, column, width, mean));
  }

  const S *dy, *x;
  const T *means, *rstds;
  int64_t width;
};

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    layer_norm_input_grad(Rows rows, Normalised<S> given, const S* weight, S* dx) {
  rows.each_own([&](int64_t row, int64_t at, int64_t width) {
    const auto times = [](T a, T b) { return a * b; };
    const auto weighted = [&](int64_t column) {
      return each(times, given.grads(row, column), load_pack(weight, column, width));
    };
    T offset = 0, slope = 0;
    for (int64_t column : lane_packs<S>(0, width)) {
      const Values<S> grads = weighted(column);
      offset += pack_sum(grads);
      slope += pack_sum(each(times, grads, given.units(row, column)));
    }
    offset = team_sum(offset) / T(width);
    slope = team_sum(slope) / T(width);
    const T rstd = given.rstds[row];
    for (int64_t column : lane_packs<S>(0, width)) {
      store_pack(dx + at, column, width,
                 each([&](T grad, T unit) { return (grad - fma(unit, slope, offset)) * rstd; },
                      weighted(column), given.units(row, column)));
    }
  });
}

/// Each piece of the rows gets its own share of the parameters' gradients.
template <class S, class T = Computed<S>>
__global__ void layer_norm_shares(Columns<S> columns, Normalised<S> given, T* weight_shares,
                                  T* bias_shares) {
  const auto add = [](const Values<S>& a, const Values<S>& b) {
    return each([](T x, T y) { return x + y; }, a, b);
  };
  columns.each_task([&](Range rows, int64_t column, int64_t piece) {
    Values<S> dweight{}, dbias{};
    for (int64_t row : rows) {
      const Values<S> grads = given.grads(row, column);
      dweight = each([](T grad, T unit, T sum) { return fma(grad, unit, sum); }, grads,
                     given.units(row, column), dweight);
      dbias = add(dbias, grads);
    }
    dweight = column_join(dweight, add);
    dbias = column_join(dbias, add);
    PLAIT_UNROLL
    for (int i = 0; i < kPackSize<S>; ++i) {
      if (threadIdx.y != 0 || column + i >= given.width) continue;
      weight_shares[piece * given.width + column + i] = dweight[i];
      bias_shares[piece * given.width + column + i] = dbias[i];
    }
  });
}

/// The views are the losses, the rows' first logits, their log-sums and their targets' positions.
template <class T>
__global__ void pick_losses(const __grid_constant__ Strided<4> rows, DType dtype, int64_t step) {
  for (int64_t row : thread_range(rows.count)) {
    const auto [loss, logits, log_sum, position] = rows[row];
    const int64_t column = *reinterpret_cast<const int64_t*>(position);
    *reinterpret_cast<T*>(loss) =
        column < 0 ? 0
                   : *reinterpret_cast<const T*>(log_sum) - load<T>(logits + column * step, dtype);
  }
}

template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    cross_entropy_grad_rows(Rows rows, const T* dloss, const S* logits, const T* log_sums,
                            const int64_t* targets, S* dlogits) {
  rows.each_own([&](int64_t index, int64_t at, int64_t width) {
    const Row<S> row{logits + at, width};
    const T grad = dloss[index], log_sum = log_sums[index];
    const int64_t target = targets[index];
    for (int64_t column : row.packs()) {
      Values<S> grads{};
      if (target != kIgnored) {
        grads = each([&](T logit) { return grad * exp(logit - log_sum); }, row.load(column));
      }
      store_pack(dlogits + at, column, width, grads);
      if (target >= 0 && target >= column && target < column + kPackSize<S>) {
        // expm1 keeps the digits of a probability that is close to 1.
        dlogits[at + target] = cast<S>(grad * std::expm1(cast<T>(row.data[target]) - log_sum));
      }
    }
  });
}

}  // namespace
}  // namespace cuda

void cuda::softmax(Stream& stream, bool logarithm, const View& x, const View& out) {
  const Rows rows(x);
  const Input values(stream, x);
  with_stored_floating_type(x.dtype, [&]<class S>() {
    launch(stream, rows.grid<S>(), softmax_rows<S>, rows, logarithm, values.as<S>(), out.as<S>());
  });
}

void cuda::softmax_grad(Stream& stream, bool logarithm, const View& dy, const View& y,
                        const View& dx) {
  const Rows rows(y);
  const Input grads(stream, dy, y.dtype), values(stream, y);
  with_stored_floating_type(y.dtype, [&]<class S>() {
    launch(stream, rows.grid<S>(), softmax_grad_rows<S>, rows, logarithm, grads.as<S>(),
           values.as<S>(), dx.as<S>());
  });
}

void cuda::layer_norm(Stream& stream, const View& x, const View& weight, const View& bias,
                      double epsilon, const View& y, const View& mean, const View& rstd) {
  const Rows rows(x);
  const Input values(stream, x), weights(stream, weight, x.dtype), biases(stream, bias, x.dtype);
  with_stored_floating_type(x.dtype, [&]<class S>() {
    using T = Computed<S>;
    launch(stream, rows.grid<S>(), layer_norm_rows<S>, rows, values.as<S>(), weights.as<S>(),
           biases.as<S>(), static_cast<T>(epsilon), y.as<S>(), mean.as<T>(), rstd.as<T>());
  });
}

void cuda::layer_norm_grad(Stream& stream, const View& dy, const View& x, const View& weight,
                           const View& mean, const View& rstd, const View& dx, const View& dweight,
                           const View& dbias) {
  const Rows rows(x);
  const Input grads(stream, dy, x.dtype), values(stream, x), weights(stream, weight, x.dtype);
  const Input means(stream, mean), rstds(stream, rstd);
  with_stored_floating_type(x.dtype, [&]<class S>() {
    using T = Computed<S>;
    const Normalised<S> given{grads.as<S>(), values.as<S>(), means.as<T>(), rstds.as<T>(),
                              rows.width};
    launch(stream, rows.grid<S>(), layer_norm_input_grad<S>, rows, given, weights.as<S>(),
           dx.as<S>());

    const Columns<S> columns(1, rows.count, rows.width);
    const Dims shares{columns.pieces.value(), rows.width};
    const Scratch<T> weight_shares(stream, shares.product()), bias_shares(stream, shares.product());
    launch(stream, columns.grid(), layer_norm_shares<S>, columns, given, weight_shares.data(),
           bias_shares.data());
    const auto add_up = [&](const Scratch<T>& parts, const View& total) {
      cuda::reduce(stream, Reduction::kSum, parts.view(shares),
                   View::dense(total.data, total.dtype, {1, rows.width}));
    };
    add_up(weight_shares, dweight);
    add_up(bias_shares, dbias);
  });
}

void cuda::cross_entropy(Stream& stream, const View& logits, const View& log_sum,
                         const View& target, const IndexedAxis& classes, int64_t ignored,
                         const View& loss) {
  const Positions positions(stream, target, classes, logits.shape.back(), ignored);
  const int last = logits.ndim() - 1;
  const View firsts{logits.data, logits.dtype, logits.shape.slice(0, last),
                    logits.strides.slice(0, last)};
  const Walk rows{&loss, &firsts, &log_sum, &positions.view()};
  with_floating_type(logits.dtype, [&]<class T>() {
    launch(stream, Grid::of_threads(rows.numel), pick_losses<T>, rows, logits.dtype,
           logits.strides.back() * size_of(logits.dtype));
  });
}

void cuda::cross_entropy_grad(Stream& stream, const View& dloss, const View& logits,
                              const View& log_sum, const View& target, const IndexedAxis& classes,
                              int64_t ignored, const View& dlogits) {
  const Rows rows(logits);
  const Positions positions(stream, target, classes, rows.width, ignored);
  const Input grads(stream, dloss, log_sum.dtype), values(stream, logits),
      log_sums(stream, log_sum);
  with_stored_floating_type(logits.dtype, [&]<class S>() {
    using T = Computed<S>;
    launch(stream, rows.grid<S>(), cross_entropy_grad_rows<S>, rows, grads.as<T>(), values.as<S>(),
           log_sums.as<T>(), positions.data(), dlogits.as<S>());
  });
}

}  // namespace plait::kernels
