#include "kernels/product.h"

#include "kernels/attention.h"
#include "support.h"

namespace plait::kernels {
namespace {

/// Row-major a[m, k] b[k, n], with either operand perhaps stored as its transpose.
Values multiplied(const double* a, const double* b, int64_t m, int64_t n, int64_t k,
                  bool a_transposed = false, bool b_transposed = false) {
  Values product(m * n);
  double* out = product.data();
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      long double sum = 0;
      for (int64_t s = 0; s < k; ++s) {
        sum += a[a_transposed ? s * m + i : i * k + s] * b[b_transposed ? j * k + s : s * n + j];
      }
      *out++ = static_cast<double>(sum);
    }
  }
  return product;
}

void append(Values& all, const Values& more) { all.insert(all.end(), more.begin(), more.end()); }

class Product : public KernelTest {
 protected:
  void check(DType dtype, int64_t m, int64_t n, int64_t k, Order left, Order right, bool biased) {
    const Array a = Array::random(dtype, {m, k}, left), b = Array::random(dtype, {k, n}, right);
    const Array bias = Array::random(dtype, {n}, left), out(dtype, {m, n});
    dot(stream(), a, b, 1, biased ? std::optional<View>(bias) : std::nullopt, out);
    Values expected = multiplied(values_of(a).data(), values_of(b).data(), m, n, k);
    const Values row = values_of(bias);
    for (size_t i = 0; biased && i < expected.size(); ++i) expected[i] += row[i % n];
    EXPECT_TRUE(near(out, expected, 2, k + 1)) << "k = " << k;
  }
};
PLAIT_IN_EVERY_SETTING(Product);

TEST_P(Product, SmallMatricesOfEveryTileShape) {
  for (int64_t m : {0, 1, 4, 7, 8}) {
    for (int64_t n : {0, 1, 8, 17, 33, 117}) {
      for (int64_t k : {0, 1, 9}) {
        for (int i = 0; i < 4; ++i) {
          check(i == 3 ? kFloat64 : kFloat32, m, n, k, kOrders[(i + m) % 4], kOrders[i],
                i == n % 4);
        }
      }
    }
  }
}

TEST_P(Product, LargeMatricesInEveryOrder) {
  for (int pair = 0; pair < 16; ++pair) {
    check(kFloat32, 67, 71, 130, kOrders[pair / 4], kOrders[pair % 4], pair % 3 == 0);
  }
  for (DType dtype : {kFloat32, kFloat64, kInt32}) {
    check(dtype, 131, 101, 140, Order::kDense, Order::kTransposed, true);
  }
}

TEST_P(Product, SidesThatTakeSeveralBlocks) {
  for (Order order : {Order::kDense, Order::kTransposed}) {
    check(kFloat32, 13, 19, 1100, order, order, true);
    check(kFloat32, 401, 23, 30, order, Order::kDense, true);
    check(kFloat32, 33, 1090, 8, order, order, true);
  }
  check(kFloat32, 2, 4200, 35, Order::kDense, Order::kDense, true);
}

TEST_P(Product, SingleRowsAndColumns) {
  for (Order order : {Order::kDense, Order::kTransposed}) {
    check(kFloat32, 1, 600, 500, Order::kSpaced, order, true);
    check(kFloat32, 600, 1, 500, order, Order::kSpaced, false);
    check(kFloat32, 600, 500, 1, order, order, false);
    check(kFloat32, 37, 1, 130, order, Order::kDense, true);
    check(kFloat64, 2, 3, 300, Order::kDense, order, true);
  }
}

TEST_P(Product, FewRowsAgainstAHugeTranspose) {
  check(kFloat32, 2, 8009, 131, Order::kDense, Order::kTransposed, true);
}

TEST_P(Product, NarrowTypesAccumulateInWideOnes) {
  check(kFloat16, 5, 6, 300, Order::kDense, Order::kTransposed, true);
  check(kBFloat16, 5, 6, 300, Order::kTransposed, Order::kDense, false);
  check(kInt8, 5, 6, 7, Order::kDense, Order::kDense, true);
}

TEST_P(Product, DotFoldsGroupsOfAxes) {
  for (Order order : kOrders) {
    const Array a = Array::random(kFloat32, {2, 3, 4, 5}, order);
    const Array b = Array::random(kFloat32, {4, 5, 3, 2}, order), out(kFloat32, {2, 3, 3, 2});
    dot(stream(), a, b, 2, std::nullopt, out);
    EXPECT_TRUE(near(out, multiplied(values_of(a).data(), values_of(b).data(), 6, 6, 20), 2, 20));
  }
}

TEST_P(Product, MatmulBroadcastsTheLeadingAxes) {
  const Dims batches[][3] = {{{2, 1}, {3}, {2, 3}}, {{3}, {}, {3}},  {{}, {3}, {3}},
                             {{3}, {1, 1}, {1, 3}}, {{0}, {1}, {0}}, {{600}, {600}, {600}}};
  for (const auto& [left, right, both] : batches) {
    const Array a = Array::random(kFloat32, left.joined({4, 5}));
    const Array b = Array::random(kFloat32, right.joined({5, 6}), Order::kTransposed);
    const Array out(kFloat32, both.joined({4, 6}));
    matmul(stream(), a, b, out);
    const Values as = values_of(a.expanded(both.joined({4, 5})));
    const Values bs = values_of(b.expanded(both.joined({5, 6})));
    Values expected;
    for (int64_t i = 0; i < both.product(); ++i) {
      append(expected, multiplied(&as[i * 20], &bs[i * 30], 4, 6, 5));
    }
    EXPECT_TRUE(near(out, expected, 2, 5));
  }
}

struct AttentionCase {
  int64_t queries, keys, depth, width;
  bool causal = false;
  double dropout = 0;
  int64_t first_query = 0;
};

/// The textbook formulas, a head at a time.
struct AttentionReference {
  void add_head(const AttentionCase& c, double scale, const double* q, const double* k,
                const double* v, const double* dout, const double* mask) {
    const int64_t t = c.queries, s = c.keys;
    Values weights = multiplied(q, k, t, s, c.depth, false, true);
    Values dscores = multiplied(dout, v, t, s, c.width, false, true);
    for (int64_t i = 0; i < t; ++i) {
      double *weight = weights.data() + i * s, *grad = dscores.data() + i * s;
      double total = 0, mean_grad = 0;
      for (int64_t j = 0; j < s; ++j) {
        weight[j] = c.causal && j > c.first_query + i ? 0 : std::exp(scale * weight[j]);
        total += weight[j];
      }
      log_sum.push_back(std::log(total));
      for (int64_t j = 0; j < s; ++j) {
        weight[j] /= total;
        grad[j] *= mask[i * s + j];
        mean_grad += weight[j] * grad[j];
      }
      for (int64_t j = 0; j < s; ++j) {
        grad[j] = scale * weight[j] * (grad[j] - mean_grad);
        weight[j] *= mask[i * s + j];
      }
    }
    append(out, multiplied(weights.data(), v, t, c.width, s));
    append(dq, multiplied(dscores.data(), k, t, c.depth, s));
    append(dk, multiplied(dscores.data(), q, s, c.depth, t, true));
    append(dv, multiplied(weights.data(), dout, s, c.width, t, true));
  }

  Values out, log_sum, dq, dk, dv;
};

class Attention : public KernelTest {
 protected:
  /// The heads at hand are [1:3, 2:4] of a whole of 3 x 5.
  void check(DType dtype, const AttentionCase& c, Order order) {
    const int64_t t = c.queries, s = c.keys;
    const AttentionOptions options{
        0.3, c.causal, c.dropout, {5, 9}, {{1, 2, c.first_query}, {3, 5, c.first_query + t + 1}}};
    const Array q = Array::random(dtype, {2, 2, t, c.depth}, order, -1, 1);
    const Array k = Array::random(dtype, {2, 2, s, c.depth}, order, -1, 1);
    const Array v = Array::random(dtype, {2, 2, s, c.width}, order, -1, 1);
    const Array dout = Array::random(dtype, {2, 2, t, c.width}, order, -1, 1);
    const Array out(dtype, dout.shape), log_sum(statistics_type(dtype), {2, 2, t});
    const Array dq(dtype, q.shape), dk(dtype, k.shape), dv(dtype, v.shape);
    attention(stream(), q, k, v, options, out, log_sum);
    attention_grad(stream(), dout, q, k, v, out, log_sum, options, dq, dk, dv);

    const Array ones(kFloat64, {2, 2, t, s}, Values(4 * t * s, 1)), mask(kFloat64, ones.shape);
    dropout(stream(), options.draw, c.dropout,
            {options.queries.offset.joined({0}), options.queries.whole.joined({s})}, ones, mask);
    const Values qs = read(q), ks = read(k), vs = read(v), douts = read(dout), masks = read(mask);
    AttentionReference expected;
    for (int64_t head = 0; head < 4; ++head) {
      expected.add_head(c, options.scale, qs.data() + head * t * c.depth,
                        ks.data() + head * s * c.depth, vs.data() + head * s * c.width,
                        douts.data() + head * t * c.width, masks.data() + head * t * s);
    }
    // A GPU rounds the weights to the dtype.
    const double coarseness = epsilon_of(dtype) / epsilon_of(statistics_type(dtype));
    const double weights_ulps = stream().device() == nullptr ? 0 : coarseness / 2;
    EXPECT_TRUE(near(out, expected.out, 4 + weights_ulps, 1));
    EXPECT_TRUE(near(log_sum, expected.log_sum, 4, 1));
    // The gradients of q and k start from `out` as it was rounded to the dtype.
    const double ulps = 8 * coarseness;
    EXPECT_TRUE(near(dq, expected.dq, ulps, 1));
    EXPECT_TRUE(near(dk, expected.dk, ulps, 1));
    EXPECT_TRUE(near(dv, expected.dv, 8 + 2 * weights_ulps, 1));
  }
};
PLAIT_IN_EVERY_SETTING(Attention);

TEST_P(Attention, MatchesTheTextbookWithAndWithoutAMask) {
  for (Order order : kOrders) {
    check(kFloat32, {19, 37, 7, 5}, order);
    check(kFloat32, {37, 19, 7, 5, true}, order);
  }
  check(kFloat32, {70, 70, 32, 32, true}, Order::kDense);
  check(kFloat64, {21, 35, 9, 11, true}, Order::kSpaced);
  check(kBFloat16, {21, 35, 9, 11, true}, Order::kDense);
}

TEST_P(Attention, CountsQueriesInTheWholeTensor) {
  check(kFloat32, {18, 50, 8, 8, true, 0, 23}, Order::kDense);
  check(kFloat32, {1, 50, 8, 8, true, 0, 49}, Order::kDense);
}

TEST_P(Attention, DropsWhatDropoutWould) {
  for (DType dtype : {kFloat32, kFloat64}) {
    check(dtype, {18, 51, 8, 8, true, 0.25, 23}, Order::kDense);
    check(dtype, {5, 7, 3, 3, false, 1}, Order::kDense);
  }
}

TEST_P(Attention, TakesEmptyAxes) {
  check(kFloat32, {0, 5, 4, 4, true}, Order::kDense);
  check(kFloat32, {5, 0, 4, 4}, Order::kDense);
  check(kFloat32, {5, 5, 4, 0}, Order::kDense);
}

}  // namespace
}  // namespace plait::kernels
