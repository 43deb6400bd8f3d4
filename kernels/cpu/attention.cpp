#include "kernels/attention.h"

#include "kernels/cpu/dense.h"
#include "kernels/cpu/dropout.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/loop.h"
#include "kernels/cpu/simd.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace {

/// Queries are taken this many at a time. A block skips the keys that none of its queries see, so a
/// short one wastes little on the causal mask.
constexpr int64_t kQueryBlock = 16;
/// A block's rows of weights are whole cache lines.
constexpr int64_t kKeyAlignment = 16;

/// One head's matrix of a tensor, in dense working memory. The heads of a fused QKV tensor have
/// rows far apart, which would crowd into a few sets of the cache.
template <class T>
class HeadMatrix {
 public:
  HeadMatrix(const View& tensor, bool transposed = false)
      : tensor_(tensor), buffer_(extent(tensor.shape, tensor.ndim() - 2, tensor.ndim())) {
    const int64_t rows = tensor.shape[tensor.ndim() - 2], columns = tensor.shape.back();
    view_ = View::dense(buffer_.data(), kDTypeOf<T>, {rows, columns});
    if (transposed) view_.strides = {1, rows};
  }

  void read(int64_t head) const { copy_now(item_at(tensor_, tensor_.ndim() - 2, head), view_); }
  void write(int64_t head) const { copy_now(view_, item_at(tensor_, tensor_.ndim() - 2, head)); }
  void clear() const { std::fill_n(data(), view_.numel(), T(0)); }

  T* data() const { return buffer_.data(); }
  int64_t width() const { return view_.shape[1]; }
  T* row(int64_t index) const { return data() + index * width(); }
  Matrix<T> rows(int64_t first, int64_t count) const {
    return {data() + first * view_.strides[0], count, width(), view_.strides[0], view_.strides[1]};
  }

 private:
  const View& tensor_;
  Scratch<T> buffer_;
  View view_;
};

/// What the forward and the backward pass share: sizes, the mask and dropout.
template <class T>
struct Heads {
  Heads(const View& q, const View& k, const AttentionOptions& options)
      : options(options),
        loops(simd().of<T>()),
        shape(q.shape.slice(0, q.ndim() - 2)),
        queries(q.shape[q.ndim() - 2]),
        keys(k.shape[k.ndim() - 2]),
        depth(q.shape.back()),
        scale(static_cast<T>(options.scale)) {}

  template <class Body>
  void each_range(const Body& body) const {
    parallel_for(shape.product(), queries * keys * (depth / 4 + 4), body);
  }

  int64_t keys_seen_by(int64_t query) const {
    return options.causal ? std::min(keys, options.queries.offset.back() + query + 1) : keys;
  }
  /// How many keys the block of queries that ends before `end` works on.
  int64_t keys_of_block(int64_t end) const {
    return std::min(keys, divide_up(keys_seen_by(end - 1), kKeyAlignment) * kKeyAlignment);
  }

  /// The row-major index of a head's first query in the whole tensor.
  int64_t first_query_of(int64_t head) const {
    if (options.dropout == 0) return 0;
    const Dims place = unravel(head, shape).joined({0});
    int64_t index = 0;
    for (int axis = 0; axis < place.size(); ++axis) {
      index = index * options.queries.whole[axis] + options.queries.offset[axis] + place[axis];
    }
    return index;
  }
  void drop(int64_t whole_query, const T* weights, T* out, int64_t count) const {
    drop_run(options.draw, options.dropout, whole_query * keys, weights, out, count);
  }

  /// c = a b, or c += a b, for a dense c and dense rows of b.
  void multiply(const Matrix<T>& a, const Matrix<T>& b, T* c, bool accumulate = false) const {
    loops.multiply({a.rows, b.columns, a.columns, a.data, a.row_stride, a.column_stride, b.data,
                    b.row_stride, c, b.columns, accumulate ? c : nullptr, b.columns});
  }

  const AttentionOptions& options;
  const FloatingLoops<T>& loops;
  Dims shape;
  int64_t queries, keys, depth;
  T scale;
};

template <class T>
class Forward {
 public:
  Forward(const Heads<T>& heads, const View& q, const View& k, const View& v, const View& out)
      : heads_(heads), q_(q), k_(k, true), v_(v), out_(out), weights_(kQueryBlock * heads.keys) {}

  void run(int64_t head, T* log_sum) const {
    q_.read(head);
    k_.read(head);
    v_.read(head);
    const int64_t whole_query = heads_.first_query_of(head);
    for (int64_t first = 0; first < heads_.queries; first += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, heads_.queries - first);
      const int64_t keys = heads_.keys_of_block(first + count);
      heads_.multiply(q_.rows(first, count), k_.rows(0, keys).transposed(), weights_.data());
      for (int64_t query = first; query < first + count; ++query) {
        T* const row = weights_.data() + (query - first) * keys;
        const int64_t seen = heads_.keys_seen_by(query);
        log_sum[query] = static_cast<T>(heads_.loops.softmax(row, heads_.scale, row, seen));
        if (heads_.options.dropout != 0) heads_.drop(whole_query + query, row, row, seen);
        std::fill(row + seen, row + keys, T(0));
      }
      heads_.multiply(Matrix<T>::dense(weights_.data(), count, keys), v_.rows(0, keys),
                      out_.row(first));
    }
    out_.write(head);
  }

 private:
  const Heads<T>& heads_;
  HeadMatrix<T> q_, k_, v_, out_;
  Scratch<T> weights_;
};

struct BackwardViews {
  View dout, q, k, v, out, dq, dk, dv;
};

/// Computes the weights again from the scores and their log-sum-exp, a block of queries at a time.
template <class T>
class Backward {
 public:
  Backward(const Heads<T>& heads, const BackwardViews& views)
      : heads_(heads),
        dout_(views.dout),
        q_(views.q),
        k_(views.k),
        k_columns_(views.k, true),
        v_columns_(views.v, true),
        out_(views.out),
        dq_(views.dq),
        dk_(views.dk),
        dv_(views.dv),
        weights_(kQueryBlock * heads.keys),
        dscores_(kQueryBlock * heads.keys) {}

  void run(int64_t head, const T* log_sum) const {
    for (const auto* input : {&dout_, &q_, &k_, &k_columns_, &v_columns_, &out_}) input->read(head);
    dk_.clear();
    dv_.clear();
    const int64_t whole_query = heads_.first_query_of(head);
    for (int64_t first = 0; first < heads_.queries; first += kQueryBlock) {
      const int64_t count = std::min(kQueryBlock, heads_.queries - first);
      const int64_t keys = heads_.keys_of_block(first + count);
      const Matrix<T> q = q_.rows(first, count), dout = dout_.rows(first, count);
      heads_.multiply(q, k_columns_.rows(0, keys).transposed(), weights_.data());
      heads_.multiply(dout, v_columns_.rows(0, keys).transposed(), dscores_.data());
      for (int64_t query = first; query < first + count; ++query) {
        differentiate_row(query, whole_query + query, log_sum[query], (query - first) * keys, keys);
      }
      const auto weights = Matrix<T>::dense(weights_.data(), count, keys);
      const auto dscores = Matrix<T>::dense(dscores_.data(), count, keys);
      heads_.multiply(weights.transposed(), dout, dv_.data(), true);
      heads_.multiply(dscores.transposed(), q, dk_.data(), true);
      heads_.multiply(dscores, k_.rows(0, keys), dq_.row(first));
    }
    for (const auto* output : {&dq_, &dk_, &dv_}) output->write(head);
  }

 private:
  /// Turns a row of scores into weights, and the weights' gradient into that of the scores.
  void differentiate_row(int64_t query, int64_t whole_query, T log_sum, int64_t offset,
                         int64_t keys) const {
    const FloatingLoops<T>& loops = heads_.loops;
    T *const weights = weights_.data() + offset, *const grad = dscores_.data() + offset;
    const int64_t seen = heads_.keys_seen_by(query);
    const bool drops = heads_.options.dropout != 0;
    loops.probabilities(weights, heads_.scale, log_sum, 1, weights, seen);
    if (drops) heads_.drop(whole_query, grad, grad, seen);
    // This equals the sum of weights * grad over the row.
    const auto expected =
        static_cast<T>(loops.dot(dout_.row(query), out_.row(query), out_.width()));
    loops.softmax_grad(grad, weights, expected, heads_.scale, grad, seen);
    if (drops) heads_.drop(whole_query, weights, weights, seen);
    std::fill(weights + seen, weights + keys, T(0));
    std::fill(grad + seen, grad + keys, T(0));
  }

  const Heads<T>& heads_;
  HeadMatrix<T> dout_, q_, k_, k_columns_, v_columns_, out_, dq_, dk_, dv_;
  Scratch<T> weights_, dscores_;
};

}  // namespace

void cpu::attention(Stream& stream, const View& q, const View& k, const View& v,
                    const AttentionOptions& options, const View& out, const View& log_sum) {
  stream.run([=] {
    with_floating_type(q.dtype, [&]<class T>() {
      const Heads<T> heads(q, k, options);
      heads.each_range([&](int64_t first, int64_t last) {
        const Forward<T> pass(heads, q, k, v, out);
        for (int64_t head = first; head < last; ++head) {
          pass.run(head, log_sum.as<T>() + head * heads.queries);
        }
      });
    });
  });
}

void cpu::attention_grad(Stream& stream, const View& dout, const View& q, const View& k,
                         const View& v, const View& out, const View& log_sum,
                         const AttentionOptions& options, const View& dq, const View& dk,
                         const View& dv) {
  stream.run([views = BackwardViews{dout, q, k, v, out, dq, dk, dv}, log_sum, options] {
    with_floating_type(views.q.dtype, [&]<class T>() {
      const Heads<T> heads(views.q, views.k, options);
      const Input<T> log_sums(log_sum);
      heads.each_range([&](int64_t first, int64_t last) {
        const Backward<T> pass(heads, views);
        for (int64_t head = first; head < last; ++head) {
          pass.run(head, log_sums.data() + head * heads.queries);
        }
      });
    });
  });
}

}  // namespace plait::kernels
