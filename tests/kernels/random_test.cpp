#include "kernels/random.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <numbers>

#include "core/error.h"
#include "kernels/elementwise.h"
#include "kernels/philox.h"
#include "kernels/threads.h"
#include "support.h"

namespace plait::kernels {
namespace {

constexpr Draw kDraw{0x123456789abcdef, 0xfedcba987};
constexpr int64_t kSamples = 40000;

Window whole(const Dims& shape) { return {Dims::filled(shape.size(), 0), shape}; }

/// Kolmogorov and Smirnov's statistic. True samples exceed 2 less than once in a thousand times.
double distance_from(Values samples, double (*cdf)(double)) {
  std::sort(samples.data(), samples.data() + samples.size());
  double largest = 0;
  for (size_t i = 0; i < samples.size(); ++i) {
    largest = std::max(largest, std::abs(cdf(samples[i]) - (i + 0.5) / samples.size()));
  }
  return largest * std::sqrt(samples.size());
}

TEST(Philox, GivesThePublishedAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox(0, 0, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

class Random : public KernelTest {};
PLAIT_IN_EVERY_SETTING(Random);

TEST_P(Random, UniformIsPhiloxOfTheIndexOnEveryInstructionSet) {
  const int64_t first = (int64_t{1} << 34) - 7;  // the block counter carries into its upper word
  const Array out(kFloat32, {1100});
  uniform(stream(), kDraw, 0, 1, {{first}, {2 * first}}, out);
  Values expected;
  for (int64_t i = first; i < first + 1100; ++i) {
    expected.push_back((philox(mix(1, kDraw.seed), kDraw.offset, i / 4)[i % 4] >> 8) * 0x1p-24);
  }
  EXPECT_TRUE(near(out, expected));
}

TEST_P(Random, AWindowHoldsTheValuesOfTheWhole) {
  const Dims shape{3, 5, 1103};
  const Dims windows[][2] = {{{1, 0, 0}, {2, 5, 1103}},
                             {{0, 2, 0}, {3, 2, 1103}},
                             {{1, 1, 13}, {2, 3, 1050}},
                             {{2, 4, 1102}, {1, 1, 1}},
                             {{0, 5, 0}, {3, 0, 1103}}};
  for (DType dtype : {kBFloat16, kFloat32, kFloat64}) {
    const Array x = Array::random(dtype, shape);
    const auto draw = [&](int kind, const Dims& offset, const Dims& size, Order order) {
      Array out(dtype, size, kind == 3 ? Order::kDense : order);
      const Window window{offset, shape};
      if (kind == 0) uniform(stream(), kDraw, -1, 3, window, out);
      if (kind == 1) normal(stream(), kDraw, 1, 2, window, out);
      if (kind == 2) integers(stream(), kDraw, -5, 90, window, out);
      if (kind == 3) dropout(stream(), kDraw, 0.3, window, x.block(offset, size), out);
      return out;
    };
    for (int kind = 0; kind < 4; ++kind) {
      const Array all = draw(kind, {0, 0, 0}, shape, Order::kDense);
      int count = 0;
      for (const auto& [offset, size] : windows) {
        const Values expected = read(all.block(offset, size));
        EXPECT_TRUE(near(draw(kind, offset, size, kOrders[count++ % 4]), expected)) << kind;
      }
    }
  }
}

TEST_P(Random, ValuesFollowTheirDistributions) {
  for (DType dtype : {kFloat32, kFloat64}) {
    const Array out(dtype, {kSamples});
    uniform(stream(), kDraw, -1, 3, whole(out.shape), out);
    EXPECT_LT(distance_from(read(out), [](double x) { return (x + 1) / 4; }), 2);
    normal(stream(), kDraw, 1, 2, whole(out.shape), out);
    const auto normal_cdf = [](double x) {
      return std::erfc((1 - x) / 2 / std::numbers::sqrt2) / 2;
    };
    EXPECT_LT(distance_from(read(out), normal_cdf), 2);
  }
  const Array out(kInt64, {kSamples});
  integers(stream(), kDraw, INT64_MIN, int64_t{1} << 62, whole(out.shape), out);
  EXPECT_LT(distance_from(read(out), [](double x) { return (x + 0x1p63) / 0x3p62; }), 2);
}

TEST_P(Random, TheUpperBoundIsNeverReached) {
  for (DType dtype : {kBFloat16, kFloat16, kInt8}) {
    const Array out(dtype, {5000});
    if (is_floating(dtype)) uniform(stream(), kDraw, 100, 102, whole(out.shape), out);
    if (!is_floating(dtype)) integers(stream(), kDraw, 100, 102, whole(out.shape), out);
    const auto [lowest, highest] = std::ranges::minmax(read(out));
    EXPECT_EQ(lowest, 100);
    EXPECT_GE(highest, 101);
    EXPECT_LT(highest, 102);
  }
}

TEST_P(Random, SeedAndOffsetEachChangeTheValues) {
  const Array a(kFloat32, {}), b(kFloat32, {}), c(kFloat32, {});
  uniform(stream(), {1, 1}, 0, 1, {}, a);
  uniform(stream(), {2, 1}, 0, 1, {}, b);
  uniform(stream(), {1, 2}, 0, 1, {}, c);
  EXPECT_NE(read(a), read(b));
  EXPECT_NE(read(a), read(c));
}

TEST_P(Random, DropoutHasOneMaskForAllDTypes) {
  const auto dropped = [&](DType dtype, double p) {
    const Array ones(dtype, {kSamples}, Values(kSamples, 1)), out(dtype, {kSamples});
    dropout(stream(), kDraw, p, whole(out.shape), ones, out);
    return read(out);
  };
  const Values mask = dropped(kFloat64, 0.75);
  const int64_t kept = std::ranges::count(mask, 4);
  EXPECT_EQ(kept + std::ranges::count(mask, 0), kSamples);
  EXPECT_NEAR(kept, kSamples * 0.25, 4 * std::sqrt(kSamples * 0.25 * 0.75));
  for (DType dtype : {kFloat16, kFloat32}) EXPECT_TRUE(dropped(dtype, 0.75) == mask);
  EXPECT_TRUE(dropped(kFloat32, 0) == Values(kSamples, 1));
  EXPECT_TRUE(dropped(kFloat32, 1) == Values(kSamples, 0));
}

TEST(Threads, AForkedChildWorksWithoutItsParentsThreads) {
  const int before = thread_count();
  EXPECT_THROW(set_thread_count(0), ValueError);
  set_thread_count(2);
  Stream stream;
  const Array out(kFloat32, {1 << 18});
  fill(stream, 1, out);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // a parallel region would wait for ever
    fill(stream, 2, out);
    _exit(thread_count() == 1 && out.as<float>()[out.numel() - 1] == 2 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  set_thread_count(before);
}

}  // namespace
}  // namespace plait::kernels
