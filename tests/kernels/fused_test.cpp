#include "core/error.h"
#include "kernels/normalize.h"
#include "kernels/optimizer.h"
#include "support.h"

namespace plait::kernels {
namespace {

/// Calls `check` for each floating dtype with awkward numbers of rows and columns.
void each_case(const std::function<void(DType, int64_t rows, int64_t width, Order)>& check) {
  const int64_t sizes[][2] = {{0, 5}, {3, 1}, {2, 15}, {3, 1100}, {131, 133}};
  int count = 0;
  for (DType dtype : kFloatingTypes) {
    for (const auto& [rows, width] : sizes) check(dtype, rows, width, kOrders[count++ % 4]);
  }
}

double log_sum_exp(const double* x, int64_t count) {
  long double total = 0;
  for (int64_t i = 0; i < count; ++i) total += std::exp(static_cast<long double>(x[i]));
  return static_cast<double>(std::log(total));
}

class Normalize : public KernelTest {};
PLAIT_IN_EVERY_SETTING(Normalize);

TEST_P(Normalize, SoftmaxAndItsLogarithm) {
  each_case([&](DType dtype, int64_t rows, int64_t width, Order order) {
    const Array x = Array::random(dtype, {rows, width}, order), dy = Array::random(dtype, x.shape);
    for (bool logarithm : {false, true}) {
      const Array y(dtype, x.shape), dx(dtype, x.shape);
      softmax(stream(), logarithm, x, y);
      softmax_grad(stream(), logarithm, dy, y, dx);
      const Values xs = read(x), ys = read(y), grads = read(dy);
      Values expected, expected_grad;
      for (int64_t at = 0; at < rows * width; at += width) {
        const double log_sum = log_sum_exp(&xs[at], width);
        long double total = 0;
        for (int64_t i = at; i < at + width; ++i) total += logarithm ? grads[i] : grads[i] * ys[i];
        for (int64_t i = at; i < at + width; ++i) {
          expected.push_back(logarithm ? xs[i] - log_sum : std::exp(xs[i] - log_sum));
          expected_grad.push_back(logarithm ? grads[i] - std::exp(ys[i]) * total
                                            : ys[i] * (grads[i] - total));
        }
      }
      EXPECT_TRUE(near(y, expected, 8));
      EXPECT_TRUE(near(dx, expected_grad, 4, logarithm ? 1 : 1.0 / width));
    }
  });
}

TEST_P(Normalize, SoftmaxTakesMaskedAndHugeScores) {
  const Array x(kFloat32, {4, 2}, {-kInf, 3, 1e30, 1e30, -kInf, -kInf, kNan, 1}),
      y(kFloat32, {4, 2});
  softmax(stream(), false, x, y);
  EXPECT_TRUE(near(y, {0, 1, 0.5, 0.5, kNan, kNan, kNan, kNan}));
  softmax(stream(), true, x, y);
  EXPECT_TRUE(near(y, {-kInf, 0, -std::log(2), -std::log(2), kNan, kNan, kNan, kNan}, 1));
}

TEST_P(Normalize, LayerNormAndItsGradients) {
  each_case([&](DType dtype, int64_t rows, int64_t width, Order order) {
    const Array x = Array::random(dtype, {rows, width}, order, 0, 4);
    const Array dy = Array::random(dtype, x.shape, order), y(dtype, x.shape), dx(dtype, x.shape);
    const Array weight = Array::random(dtype, {width}, order), bias = Array::random(dtype, {width});
    const Array mean(statistics_type(dtype), {rows}), rstd(mean.dtype, {rows});
    const Array dweight(dtype, {width}), dbias(dtype, {width});
    layer_norm(stream(), x, weight, bias, 0.01, y, mean, rstd);
    layer_norm_grad(stream(), dy, x, weight, mean, rstd, dx, dweight, dbias);

    const Values xs = read(x), grads = read(dy), weights = read(weight), biases = read(bias);
    Values means, rstds, ys, dxs, dweights(width), dbiases(width);
    for (int64_t at = 0; at < rows * width; at += width) {
      const double *row = &xs[at], *grad = &grads[at];
      long double average = 0, variance = 0, offset = 0, slope = 0;
      for (int64_t i = 0; i < width; ++i) average += row[i];
      average /= width;
      for (int64_t i = 0; i < width; ++i) variance += std::pow(row[i] - average, 2) / width;
      const long double scale = 1 / std::sqrt(variance + 0.01);
      for (int64_t i = 0; i < width; ++i) {
        offset += grad[i] * weights[i] / width;
        slope += grad[i] * weights[i] * (row[i] - average) * scale / width;
      }
      for (int64_t i = 0; i < width; ++i) {
        const double unit = (row[i] - average) * scale;
        ys.push_back(unit * weights[i] + biases[i]);
        dxs.push_back(scale * (grad[i] * weights[i] - offset - unit * slope));
        dweights[i] += grad[i] * unit;
        dbiases[i] += grad[i];
      }
      means.push_back(average);
      rstds.push_back(scale);
    }
    EXPECT_TRUE(near(mean, means, 2));
    EXPECT_TRUE(near(rstd, rstds, 2));
    EXPECT_TRUE(near(y, ys, 4, 2));
    EXPECT_TRUE(near(dx, dxs, 4, 2));
    EXPECT_TRUE(near(dweight, dweights, 4, rows));
    EXPECT_TRUE(near(dbias, dbiases, 4, rows));
  });
}

TEST_P(Normalize, CrossEntropyOfAPartOfTheClasses) {
  each_case([&](DType dtype, int64_t rows, int64_t width, Order order) {
    const IndexedAxis classes{"cross_entropy", 1, 2, width + 3};
    Values targets = values_of(Array::random(kInt64, {rows}, order, 0, classes.whole));
    if (rows > 2) targets[0] = -100, targets[1] = 0, targets[2] = width + 1;
    const Array logits = Array::random(dtype, {rows, width}, order), dlogits(dtype, logits.shape);
    const Array log_sum = Array::random(statistics_type(dtype), {rows}, order, 3, 5);
    const Array dloss = Array::random(log_sum.dtype, {rows}, order), loss(log_sum.dtype, {rows});
    const Array target(kInt64, {rows}, targets, order);
    cross_entropy(stream(), logits, log_sum, target, classes, -100, loss);
    cross_entropy_grad(stream(), dloss, logits, log_sum, target, classes, -100, dlogits);

    const Values xs = read(logits), log_sums = read(log_sum), grads = read(dloss);
    Values losses(rows), expected(rows * width);
    for (int64_t i = 0; i < rows * width; ++i) {
      const int64_t row = i / width;
      if (targets[row] == -100) continue;
      const bool is_target = targets[row] == classes.first + i % width;
      if (is_target) losses[row] = log_sums[row] - xs[i];
      expected[i] = grads[row] * (std::exp(xs[i] - log_sums[row]) - is_target);
    }
    EXPECT_TRUE(near(loss, losses, 1));
    EXPECT_TRUE(near(dlogits, expected, 6));
  });
}

TEST_P(Normalize, CrossEntropyRefusesAClassThatDoesNotExist) {
  const Array logits = Array::random(kFloat32, {1, 3}), log_sum = Array::random(kFloat32, {1});
  const Array target(kInt64, {1}, Values{3}), loss(kFloat32, {1});
  const auto run = [&] {
    cross_entropy(stream(), logits, log_sum, target, {"cross_entropy", 1, 0, 3}, -100, loss);
    stream().synchronize();
  };
  EXPECT_THROW(run(), IndexError);
}

class Optimizer : public KernelTest {};
PLAIT_IN_EVERY_SETTING(Optimizer);

TEST_P(Optimizer, AdamWithEitherKindOfDecay) {
  each_case([&](DType dtype, int64_t rows, int64_t width, Order order) {
    for (bool decoupled : {false, true}) {
      const Array grad = Array::random(dtype, {rows, width}),
                  average = Array::random(dtype, grad.shape);
      const Array parameter = Array::random(dtype, grad.shape, order);
      const Array squares = Array::random(dtype, grad.shape, order, 0.5, 1);
      Values g = read(grad), p = read(parameter), m = read(average), v = read(squares);
      const AdamUpdate update{
          {0.1, 0.9, 0.99, 1e-3, 0.2, 3, decoupled}, grad, parameter, average, squares};
      adam(stream(), {&update, 1});
      for (size_t i = 0; i < g.size(); ++i) {
        (decoupled ? p[i] : g[i]) += (decoupled ? -0.1 : 1) * 0.2 * p[i];
        m[i] = 0.9 * m[i] + (1 - 0.9) * g[i];
        v[i] = 0.99 * v[i] + (1 - 0.99) * g[i] * g[i];
        p[i] -= 0.1 * m[i] / (1 - std::pow(0.9, 3)) /
                (std::sqrt(v[i] / (1 - std::pow(0.99, 3))) + 1e-3);
      }
      EXPECT_TRUE(near(parameter, p, 2, 1));
      EXPECT_TRUE(near(average, m, 2, 1));
      EXPECT_TRUE(near(squares, v, 2));
    }
  });
}

TEST_P(Optimizer, SgdWithAndWithoutMomentum) {
  int variant = 0;
  each_case([&](DType dtype, int64_t rows, int64_t width, Order order) {
    const bool has_momentum = variant % 7 != 3;
    const SgdOptions options{0.1, has_momentum ? 0.9 : 0, 0.25,
                             0.2, variant % 2 == 0,       variant % 3 == 0};
    ++variant;
    const Array grad = Array::random(dtype, {rows, width}, order);
    const Array parameter = Array::random(dtype, grad.shape);
    const Array velocity = options.first_step ? Array(dtype, grad.shape, Values(rows * width, kNan))
                                              : Array::random(dtype, grad.shape, order);
    Values g = read(grad), p = read(parameter), v = read(velocity);
    const SgdUpdate update{options, grad, parameter,
                           has_momentum ? std::optional<View>(velocity) : std::nullopt};
    sgd(stream(), {&update, 1});
    for (size_t i = 0; i < g.size(); ++i) {
      g[i] += 0.2 * p[i];
      if (has_momentum) {
        v[i] = options.first_step ? g[i] : 0.9 * v[i] + 0.75 * g[i];
        g[i] = options.nesterov ? g[i] + 0.9 * v[i] : v[i];
      }
      p[i] -= 0.1 * g[i];
    }
    EXPECT_TRUE(near(parameter, p, 2, 1));
    EXPECT_TRUE(near(velocity, v, 2, 2));
  });
}

}  // namespace
}  // namespace plait::kernels
