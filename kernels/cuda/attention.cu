// Attention that cuDNN does not fuse: products through cuBLASLt, with a kernel for the rows between
// them, on as many heads or queries at a time as a fixed amount of memory holds.

#include <cmath>

#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/product.h"
#include "kernels/cuda/random_words.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/teams.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

#ifdef PLAIT_CUDA_ON_HOST
constexpr int64_t kMostScores = 1 << 11;  // so that the tests' small cases take several blocks
#else
constexpr int64_t kMostScores = 1 << 26;
#endif
/// Rows of scores start at multiples of this, as tensor cores like them.
constexpr int64_t kRowAlignment = 8;
/// One call of Philox serves this many neighbouring weights.
constexpr int kGroup = 4;

/// Some queries of some heads.
struct Block {
  int64_t first_head, heads, first_query, queries;

  /// Of a tensor [heads, keys, ...], and of one [heads, queries, ...].
  View keys_of(const View& x) const { return x.sliced(0, first_head, heads); }
  View queries_of(const View& x) const { return keys_of(x).sliced(1, first_query, queries); }
};

/// What the kernels know of the rows of scores.
struct ScoreRows {
  ScoreRows(const View& q, const View& k, const AttentionOptions& options)
      : heads(extent(q.shape, 0, q.ndim() - 2)),
        queries(q.shape[q.ndim() - 2]),
        keys(k.shape[k.ndim() - 2]),
        step(divide_up(keys, kRowAlignment) * kRowAlignment),
        seen_by_first(options.causal ? options.queries.offset.back() + 1 : keys),
        scale(options.scale),
        dropout(options.dropout),
        random(options.draw, Distribution::kDropout) {
    if (dropout == 0) return;
    const Dims strides = contiguous_strides(options.queries.whole);
    for (; axes < strides.size(); ++axes) {
      sizes[axes] = q.shape[axes];
      whole_strides[axes] = strides[axes];
      origin += options.queries.offset[axes] * strides[axes];
    }
  }

  int64_t most_rows() const {
    return std::clamp<int64_t>(kMostScores / std::max<int64_t>(step, 1), 1, heads * queries);
  }
  template <class Visit>
  void each_block(const Visit& visit) const {
    const int64_t count = std::min(queries, most_rows()), width = most_rows() / count;
    for (int64_t head = 0; head < heads; head += width) {
      for (int64_t query = 0; query < queries; query += count) {
        visit(Block{head, std::min(width, heads - head), query, std::min(count, queries - query)});
      }
    }
  }
  View scores(const Block& block, void* data, DType dtype) const {
    return View::dense(data, dtype, {block.heads, block.queries, step}).sliced(2, 0, keys);
  }
  Grid grid(const Block& block) const {
    return team_grid(block.heads * block.queries, divide_up(keys, kGroup));
  }

  /// The place of a block's row among all the queries of this region.
  __device__ int64_t query_of(const Block& block, int64_t row) const {
    return (block.first_head + row / block.queries) * queries + block.first_query +
           row % block.queries;
  }
  __device__ int64_t seen_by(int64_t query) const {
    return std::min(keys, seen_by_first + query % queries);
  }

  /// Calls `visit(column, factor)` for this lane's share of a row, with what dropout multiplies by.
  template <class T, class Visit>
  __device__ void each_weight(int64_t query, const Visit& visit) const {
    int64_t whole_query = origin;
    PLAIT_NO_UNROLL
    for (int64_t axis = axes - 1, rest = query; axis >= 0; rest /= sizes[axis--]) {
      whole_query += rest % sizes[axis] * whole_strides[axis];
    }
    const int64_t start = whole_query * keys, seen = seen_by(query);
    const Dropping<T> dropping(dropout);
    for (int64_t first : Range{int64_t{threadIdx.x} * kGroup - start % kGroup, keys,
                               int64_t{blockDim.x} * kGroup}) {
      std::array<uint32_t, kGroup> words{};
      if (dropout != 0 && first < seen) words = random.block((start + first) / kGroup);
      PLAIT_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        if (first + i >= 0 && first + i < keys) visit(first + i, dropping.factor(words[i]));
      }
    }
  }

  int64_t heads, queries, keys, step, seen_by_first;
  double scale, dropout;
  RandomWords random;
  // Only for dropout: where the queries lie in the whole tensor.
  int axes = 0;
  int64_t origin = 0, sizes[kMaxDims] = {}, whole_strides[kMaxDims] = {};
};

/// `weights` may be the memory of `scores`.
template <class S, class T = Computed<S>>
__global__ void __launch_bounds__(kMaxTeamSize)
    weigh(const __grid_constant__ ScoreRows rows, Block block, const T* scores, S* weights,
          T* log_sums) {
  const auto scale = static_cast<T>(rows.scale);
  each_team_row(block.heads * block.queries, [&](int64_t row, bool is_real) {
    const int64_t query = rows.query_of(block, row), seen = is_real ? rows.seen_by(query) : 0;
    const T* const score = scores + row * rows.step;
    const Range mine{threadIdx.x, seen, blockDim.x};
    T peak = -INFINITY, total = 0;
    for (int64_t i : mine) peak = std::fmax(peak, score[i] * scale);
    peak = team_join(peak, [](T a, T b) { return std::fmax(a, b); });
    for (int64_t i : mine) total += std::exp(score[i] * scale - peak);
    total = team_sum(total);
    __syncthreads();  // the scores are about to be overwritten
    if (!is_real) return;
    if (threadIdx.x == 0) log_sums[query] = peak == -INFINITY ? peak : peak + std::log(total);
    const T share = 1 / total;
    rows.each_weight<T>(query, [&](int64_t i, T factor) {
      weights[row * rows.step + i] =
          cast<S>(i < seen ? std::exp(score[i] * scale - peak) * share * factor : 0);
    });
  });
}

template <class S, class T = Computed<S>>
struct GradRows {
  const T *scores, *dweights, *log_sums;
  const S *dout, *out;
  int64_t width;
  /// These may be the memory of the first two.
  S *weights, *dscores;
};

template <class S>
__global__ void __launch_bounds__(kMaxTeamSize)
    differentiate(const __grid_constant__ ScoreRows rows, Block block, GradRows<S> at) {
  using T = Computed<S>;
  const auto scale = static_cast<T>(rows.scale);
  each_team_row(block.heads * block.queries, [&](int64_t row, bool is_real) {
    const int64_t query = rows.query_of(block, row), seen = rows.seen_by(query);
    // This equals the sum of weights * dweights over the row.
    T expected = 0;
    for (int64_t i : Range{query * at.width + threadIdx.x, (query + 1) * at.width, blockDim.x}) {
      expected += cast<T>(at.dout[i]) * cast<T>(at.out[i]);
    }
    expected = team_sum(expected);
    if (!is_real) return;
    const T log_sum = at.log_sums[query];
    rows.each_weight<T>(query, [&](int64_t column, T factor) {
      const int64_t i = row * rows.step + column;
      const T weight = column < seen ? std::exp(at.scores[i] * scale - log_sum) : 0;
      at.dscores[i] =
          cast<S>(column < seen ? scale * weight * (at.dweights[i] * factor - expected) : 0);
      at.weights[i] = cast<S>(weight * factor);
    });
  });
}

/// A block's scores as a product gives them, and as the next product takes them.
template <class S, class T = Computed<S>>
class Scores {
 public:
  Scores(Stream& stream, const ScoreRows& rows)
      : wide_(stream, rows.most_rows() * rows.step),
        narrow_(stream, std::is_same_v<S, T> ? 0 : rows.most_rows() * rows.step) {}

  T* wide() const { return wide_.data(); }
  S* narrow() const { return std::is_same_v<S, T> ? reinterpret_cast<S*>(wide()) : narrow_.data(); }

 private:
  Scratch<T> wide_;
  Scratch<S> narrow_;
};

/// A dense tensor [..., position, feature] as [head, position, feature].
View by_head(const View& x) {
  return View::dense(x.data, x.dtype,
                     {extent(x.shape, 0, x.ndim() - 2), x.shape[x.ndim() - 2], x.shape.back()});
}

View transposed(const View& x) { return x.permuted({0, 2, 1}); }

}  // namespace
}  // namespace cuda

void cuda::attention(Stream& stream, const View& q, const View& k, const View& v,
                     const AttentionOptions& options, const View& out, const View& log_sum) {
  if (log_sum.numel() == 0) return;
  if (k.numel() > 0 && v.numel() > 0 && cudnn::attention(stream, q, k, v, options, out, log_sum))
    return;
  const ScoreRows rows(q, k, options);
  const Input queries(stream, q), keys(stream, k), values(stream, v);
  with_stored_floating_type(q.dtype, [&]<class S>() {
    using T = Computed<S>;
    const Scores<S> scores(stream, rows);
    rows.each_block([&](const Block& block) {
      multiply(stream, {block.queries_of(by_head(queries.view())),
                        transposed(block.keys_of(by_head(keys.view()))),
                        rows.scores(block, scores.wide(), log_sum.dtype)});
      launch(stream, rows.grid(block), weigh<S>, rows, block, scores.wide(), scores.narrow(),
             log_sum.as<T>());
      multiply(stream, {rows.scores(block, scores.narrow(), q.dtype),
                        block.keys_of(by_head(values.view())), block.queries_of(by_head(out))});
    });
  });
}

void cuda::attention_grad(Stream& stream, const View& dout, const View& q, const View& k,
                          const View& v, const View& out, const View& log_sum,
                          const AttentionOptions& options, const View& dq, const View& dk,
                          const View& dv) {
  if (log_sum.numel() == 0) {
    kernels::fill(stream, 0, dk);
    return kernels::fill(stream, 0, dv);
  }
  if (k.numel() > 0 && v.numel() > 0 &&
      cudnn::attention_grad(stream, dout, q, k, v, out, log_sum, options, dq, dk, dv)) {
    return;
  }
  const ScoreRows rows(q, k, options);
  const Input grads(stream, dout), queries(stream, q), keys(stream, k), values(stream, v);
  const Input results(stream, out), log_sums(stream, log_sum);
  // A head that takes several blocks adds up their shares in the wide dtype.
  const DType summed = rows.most_rows() < rows.queries ? log_sum.dtype : q.dtype;
  const StandIn key_grads(stream, dk, summed), value_grads(stream, dv, summed);
  with_stored_floating_type(q.dtype, [&]<class S>() {
    const Scores<S> forward(stream, rows), backward(stream, rows);
    rows.each_block([&](const Block& block) {
      const View some_q = block.queries_of(by_head(queries.view())),
                 some_k = block.keys_of(by_head(keys.view()));
      const View some_dout = block.queries_of(by_head(grads.view()));
      multiply(stream,
               {some_q, transposed(some_k), rows.scores(block, forward.wide(), log_sum.dtype)});
      multiply(stream, {some_dout, transposed(block.keys_of(by_head(values.view()))),
                        rows.scores(block, backward.wide(), log_sum.dtype)});
      launch(stream, rows.grid(block), differentiate<S>, rows, block,
             {forward.wide(), backward.wide(), log_sums.as<Computed<S>>(), grads.as<S>(),
              results.as<S>(), out.shape.back(), forward.narrow(), backward.narrow()});
      const View weights = rows.scores(block, forward.narrow(), q.dtype);
      const View dscores = rows.scores(block, backward.narrow(), q.dtype);
      const bool adds = block.first_query > 0;
      multiply(
          stream,
          {transposed(weights), some_dout, block.keys_of(by_head(value_grads.view())), {}, adds});
      multiply(stream,
               {transposed(dscores), some_q, block.keys_of(by_head(key_grads.view())), {}, adds});
      multiply(stream, {dscores, some_k, block.queries_of(by_head(dq))});
    });
  });
  key_grads.write();
  value_grads.write();
}

}  // namespace plait::kernels
