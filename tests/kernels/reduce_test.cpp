#include "kernels/reduce.h"

#include "core/error.h"
#include "kernels/index.h"
#include "kernels/optimizer.h"
#include "kernels/threads.h"
#include "support.h"

namespace plait::kernels {
namespace {

using enum Reduction;

Values reduced(Reduction reduction, const View& x, const Dims& kept) {
  const long double starts[] = {0, 1, -kInf, kInf, 0};
  std::vector<long double> totals(kept.product(), starts[static_cast<int>(reduction)]);
  const Values values = values_of(x);
  const double* next = values.data();
  each_index(x.shape, [&](const Dims& index) {
    int64_t flat = 0;
    for (int axis = 0; axis < kept.size(); ++axis)
      flat = flat * kept[axis] + index[axis] % kept[axis];
    long double &total = totals[flat], value = *next++;
    if (reduction == kSum) total += value;
    if (reduction == kProduct) total *= value;
    if (reduction == kMax) total = std::max(total, value);
    if (reduction == kMin) total = std::min(total, value);
    if (reduction == kLogSumExp) total += std::exp(value);
  });
  Values results;
  for (long double total : totals)
    results.push_back(reduction == kLogSumExp ? std::log(total) : total);
  return results;
}

class Reduce : public KernelTest {
 protected:
  Array run(Reduction reduction, const Array& x, const Dims& kept) {
    Array out(x.dtype, kept);
    reduce(stream(), reduction, x, out);
    stream().synchronize();
    return out;
  }
};
PLAIT_IN_EVERY_SETTING(Reduce);

TEST_P(Reduce, TakesAnySetOfAxes) {
  const Dims shape{3, 2, 1, 4, 5};
  for (int axes = 0; axes < 32; ++axes) {
    Dims kept = shape;
    for (int axis = 0; axis < 5; ++axis) kept[axis] = (axes >> axis & 1) != 0 ? 1 : shape[axis];
    for (DType dtype : kFloatingTypes) {
      const Array x = Array::random(dtype, shape, kOrders[(axes + axes / 4) % 4], 0.8, 1.2);
      for (Reduction reduction : {kSum, kProduct, kMax, kMin, kLogSumExp}) {
        EXPECT_TRUE(near(run(reduction, x, kept), reduced(reduction, x, kept), 8)) << axes;
      }
    }
    const Array x = Array::random(kInt16, shape, kOrders[axes % 4], -100, 100);
    for (Reduction reduction : {kSum, kMax, kMin}) {
      EXPECT_TRUE(near(run(reduction, x, kept), reduced(reduction, x, kept)));
    }
  }
}

TEST_P(Reduce, ErrorDoesNotGrowWithTheCount) {
  const Dims shapes[][2] = {{{2, 70001}, {2, 1}}, {{70001, 2}, {1, 2}}, {{61, 2100}, {1, 2100}}};
  for (const auto& [shape, kept] : shapes) {
    const Array x = Array::random(kFloat32, shape, Order::kDense, 0.09, 0.11);
    for (Reduction reduction : {kSum, kLogSumExp}) {
      EXPECT_TRUE(near(run(reduction, x, kept), reduced(reduction, x, kept), 4));
    }
  }
}

TEST_P(Reduce, ThreadsDoNotChangeTheSum) {
  const Array x = Array::random(kFloat32, {300001});
  const Values first = values_of(run(kSum, x, {1}));
  set_thread_count(3);
  EXPECT_EQ(values_of(run(kSum, x, {1})), first);
}

TEST_P(Reduce, NoElementsGiveTheIdentity) {
  const Array floats(kFloat32, {0, 2});
  EXPECT_TRUE(near(run(kSum, floats, {1, 2}), {0, 0}));
  EXPECT_TRUE(near(run(kProduct, floats, {1, 1}), {1}));
  EXPECT_TRUE(near(run(kLogSumExp, floats, {1, 1}), {-kInf}));
  EXPECT_TRUE(near(run(kMin, floats, {0, 1}), {}));
  EXPECT_TRUE(near(run(kMax, Array(kInt8, {0}), {1}), {-128}));
  EXPECT_TRUE(near(run(kMin, Array(kInt32, {0}), {1}), {INT32_MAX}));
  EXPECT_TRUE(near(run(kMin, Array(kBool, {0}), {1}), {1}));
}

TEST_P(Reduce, KeepsNanAndInfinity) {
  for (Order order : {Order::kDense, Order::kTransposed}) {
    const Array x(kFloat32, {5, 2}, {kNan, 1, 1, kNan, -kInf, -kInf, kInf, 1, -kInf, 1000}, order);
    EXPECT_TRUE(near(run(kMax, x, {5, 1}), {kNan, kNan, -kInf, kInf, 1000}));
    EXPECT_TRUE(near(run(kMin, x, {5, 1}), {kNan, kNan, -kInf, 1, -kInf}));
    EXPECT_TRUE(near(run(kLogSumExp, x, {5, 1}), {kNan, kNan, -kInf, kInf, 1000}));
  }
}

TEST_P(Reduce, BoolSumIsAnyAndProductIsAll) {
  const Array x(kBool, {3, 2}, {0, 0, 0, 1, 1, 1});
  EXPECT_TRUE(near(run(kSum, x, {3, 1}), {0, 1, 1}));
  EXPECT_TRUE(near(run(kProduct, x, {3, 1}), {0, 0, 1}));
}

TEST_P(Reduce, StatisticsOfNarrowTypesAreFloat32) {
  const Array x = Array::random(kBFloat16, {3, 1500}, Order::kTransposed);
  const Array log_sum(kFloat32, {3, 1}), squares(kFloat32, {});
  reduce(stream(), kLogSumExp, x, log_sum);
  EXPECT_TRUE(near(log_sum, reduced(kLogSumExp, x, {3, 1}), 4));
  square_sum(stream(), x, squares);
  double total = 0;
  for (double value : values_of(x)) total += value * value;
  EXPECT_TRUE(near(squares, {total}, 2));
}

TEST_P(Reduce, ArgReduceFindsTheFirstExtremeOrNan) {
  const Array x(kFloat32, {3, 4}, {1, 5, 5, 1, 2, 9, kNan, kNan, 0, 0, 0, -1}, Order::kSpaced);
  const Array rows(kInt64, {3, 1}), columns(kInt64, {1, 4});
  arg_reduce(stream(), kMax, x, 1, rows);
  EXPECT_TRUE(near(rows, {1, 2, 0}));
  arg_reduce(stream(), kMin, x, 0, columns);
  EXPECT_TRUE(near(columns, {2, 2, 1, 1}));
}

TEST_P(Reduce, ScanRunsAlongEitherAxis) {
  for (DType dtype : {kInt8, kFloat16, kFloat64}) {
    const Array x(dtype, {2, 3}, {1, 2, 3, 4, -5, 6}, Order::kReversed), out(dtype, {2, 3});
    scan(stream(), kSum, x, 0, out);
    EXPECT_TRUE(near(out, {1, 2, 3, 5, -3, 9}));
    scan(stream(), kProduct, x, 1, out);
    EXPECT_TRUE(near(out, {1, 2, 6, 4, -20, -120}));
  }
}

TEST_P(Reduce, ArgsortIsStableWithNanLargest) {
  const Array x(kFloat32, {7, 1}, {2, kNan, 0.0, -kInf, 2, -0.0, -1}), order(kInt64, {7, 1});
  argsort(stream(), x, 0, false, order);
  EXPECT_TRUE(near(order, {3, 6, 2, 5, 0, 4, 1}));
  argsort(stream(), x, 0, true, order);
  EXPECT_TRUE(near(order, {1, 0, 4, 2, 5, 6, 3}));
}

TEST_P(Reduce, ShortArgsortIsTheStartOfTheFullOne) {
  const Array x = Array::random(kInt32, {2, 200}, Order::kDense, -20, 20);
  const Array all(kInt64, {2, 200}), top(kInt64, {2, 9});
  argsort(stream(), x, 1, true, all);
  argsort(stream(), x, 1, true, top);
  EXPECT_TRUE(near(top, read(all.sliced(1, 0, 9))));
}

class Index : public KernelTest {};
PLAIT_IN_EVERY_SETTING(Index);

TEST_P(Index, TakeAndPutReachOnlyThePartAtHand) {
  const IndexedAxis along{"take", 1, 2, 7, true};  // positions 2 to 4 of 7
  const Values picks{4, 0, -5, 4, 6, 3};
  const int64_t positions[] = {2, -1, 0, 2, -1, 1};
  for (int64_t inner : {0, 1, 37}) {
    for (int i = 0; i < 4; ++i) {
      const DType dtype = i % 2 == 0 ? kFloat32 : kInt16;
      const Array indices(kInt64, {2, 3}, picks, kOrders[i]), taken(dtype, {2, 2, 3, inner});
      const Array x = Array::random(dtype, {2, 3, inner}, kOrders[i], 1, 100);
      const Array values = Array::random(dtype, taken.shape, kOrders[i], 1, 100);
      const Values table = values_of(x), given = values_of(values);
      const Array added(dtype, x.shape, table), assigned(dtype, x.shape, table);
      take(stream(), x, along, indices, taken);
      put(stream(), Write::kAdd, values, along, indices, added);
      put(stream(), Write::kAssign, values, along, indices, assigned);

      Values read_values, sums = table, last_values = table;
      each_index({2, 6, inner}, [&](const Dims& at) {
        const int64_t position = positions[at[1]], flat = flat_index(at.with(1, position), x.shape);
        const double value = given[read_values.size()];
        read_values.push_back(position < 0 ? 0 : table[flat]);
        if (position >= 0) sums[flat] += value, last_values[flat] = value;
      });
      EXPECT_TRUE(near(taken, read_values));
      EXPECT_TRUE(near(added, sums, 1));
      EXPECT_TRUE(near(assigned, last_values));
    }
  }
}

TEST_P(Index, TakeSharesManyRowsAmongThreads) {
  const Array x = Array::random(kFloat32, {3, 10, 90}), out(kFloat32, {3, 301, 90});
  const Array indices = Array::random(kInt64, {301}, Order::kDense, 0, 10);
  take(stream(), x, {"take", 1, 0, 10}, indices, out);
  const Values table = values_of(x), rows = values_of(indices);
  Values expected;
  each_index(out.shape, [&](const Dims& at) {
    expected.push_back(table[(at[0] * 10 + static_cast<int64_t>(rows[at[1]])) * 90 + at[2]]);
  });
  EXPECT_TRUE(near(out, expected));
}

TEST_P(Index, GatherAndScatterFollowEachElementsIndex) {
  const IndexedAxis along{"gather", 0, 1, 4};  // rows 1 and 2 of 4
  for (Order order : kOrders) {
    const Array x(kFloat64, {2, 2}, {1, 2, 3, 4}, order), out(kFloat64, {3, 2});
    const Array indices(kInt64, {3, 2}, {2, 0, 2, 1, 1, 3}, order);
    gather(stream(), x, along, indices, out);
    EXPECT_TRUE(near(out, {3, 0, 3, 2, 1, 0}));
    const Array values(kInt32, {3, 2}, {10, 20, 30, 40, 50, 60}, order);
    const Array added(kInt32, {2, 2}, {1, 2, 3, 4}), assigned(kInt32, {2, 2}, {1, 2, 3, 4});
    scatter(stream(), Write::kAdd, values, along, indices, added);
    scatter(stream(), Write::kAssign, values, along, indices, assigned);
    EXPECT_TRUE(near(added, {51, 42, 43, 4}));
    EXPECT_TRUE(near(assigned, {50, 40, 30, 4}));
  }
}

TEST_P(Index, BadIndexIsRefusedBeforeAnyWrite) {
  const Array target(kFloat32, {3}, {1, 2, 3}), values(kFloat32, {2}, {8, 9});
  for (double bad : {3, -1}) {
    const Array indices(kInt64, {2}, {0, bad});
    try {
      put(stream(), Write::kAssign, values, {"index_put", 0, 0, 3}, indices, target);
      stream().synchronize();
      ADD_FAILURE() << "accepted " << bad;
    } catch (const IndexError& error) {
      EXPECT_EQ(error.what(),
                text("index_put: index {} is out of bounds for dimension 0 with size 3", bad));
    }
    EXPECT_TRUE(near(target, {1, 2, 3}));
  }
}

}  // namespace
}  // namespace plait::kernels
