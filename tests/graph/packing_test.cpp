#include "graph/packing/packing.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "core/error.h"

namespace plait::graph {
namespace {

using Buffers = std::vector<Lifetime>;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
// Only for problems whose bound can be met, at which the search stops.
constexpr double kAmpleSeconds = 600;

/// The highest end. It fails the test if two buffers that are live together overlap.
int64_t checked_peak(const Buffers& buffers, const std::vector<int64_t>& offsets) {
  EXPECT_EQ(offsets.size(), buffers.size());
  int64_t peak = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Lifetime& a = buffers[i];
    EXPECT_GE(offsets.at(i), 0);
    if (a.first == a.end || a.size == 0) continue;
    peak = std::max(peak, offsets[i] + a.size);
    for (size_t j = 0; j < i; ++j) {
      const Lifetime& b = buffers[j];
      if (b.first == b.end || b.size == 0 || a.end <= b.first || b.end <= a.first) continue;
      if (offsets[i] < offsets[j] + b.size && offsets[j] < offsets[i] + a.size) {
        ADD_FAILURE() << "buffers " << i << " and " << j << " overlap";
        return kLargest;
      }
    }
  }
  return peak;
}

Buffers random_buffers(int count, int steps, std::mt19937& rng) {
  Buffers buffers;
  for (int i = 0; i < count; ++i) {
    const int64_t first = static_cast<int64_t>(rng() % steps) - steps / 2;
    const int64_t length = rng() % steps, size = 64 * (rng() % 20);
    buffers.push_back({first, first + length, size});
  }
  return buffers;
}

/// Cuts a rectangle into five, around a middle piece, so the pieces pack with no gap.
void cut_pinwheels(Lifetime piece, int depth, std::mt19937& rng, Buffers& pieces) {
  const auto [first, end, size] = piece;
  if (depth == 0 || end - first < 6 || size < 6) return pieces.push_back(piece);
  const auto inset = [&](int64_t length) -> int64_t { return 1 + rng() % (length / 2 - 1); };
  const int64_t early = first + inset(end - first), late = end - inset(end - first);
  const int64_t low = inset(size), high = size - inset(size);
  for (const Lifetime& each : Buffers{{first, late, low},
                                      {late, end, high},
                                      {early, end, size - high},
                                      {first, early, size - low},
                                      {early, late, high - low}}) {
    cut_pinwheels(each, depth - 1, rng, pieces);
  }
}

/// Activations live from forward to backward, and the weights' gradients from there to the update.
Buffers training_step(int layers, int64_t tokens) {
  const std::vector<int64_t> widths{256, 768, 256, 256, 1024, 1024};
  const int64_t ops = layers * std::ssize(widths), update = 3 * ops + 2;
  Buffers buffers{{ops, ops + 2, tokens * 4096}};
  for (int64_t op = 0; op < ops; ++op) {
    const int64_t inputs = widths[op % widths.size()], outputs = widths[(op + 1) % widths.size()];
    const int64_t backward = update - 2 * (op + 1);
    buffers.push_back({op, op + 2, tokens * outputs});
    buffers.push_back({op, backward + 1, tokens * inputs});
    buffers.push_back({backward, update + 1, inputs * outputs});
    buffers.push_back({backward, update + 1, outputs});
    buffers.push_back({backward + 1, backward + 4, tokens * inputs});
  }
  return buffers;
}

TEST(Packing, NothingLiveNeedsNoRoom) {
  EXPECT_THAT(pack({}), testing::IsEmpty());
  EXPECT_EQ(lower_bound({}), 0);
  const Buffers idle{{3, 3, 100}, {0, 9, 0}};
  EXPECT_THAT(pack(idle, 1.0), testing::ElementsAre(0, 0));
  EXPECT_EQ(lower_bound(idle), 0);
}

TEST(Packing, ABufferReusesTheRoomOfOneThatEndsAsItStarts) {
  EXPECT_THAT(pack(Buffers{{0, 2, 64}, {2, 4, 128}, {4, 5, 64}}), testing::Each(0));
}

TEST(Packing, TheBoundIsTheLoadOfTheFullestStep) {
  std::mt19937 rng(1);
  for (int count = 1; count < 60; ++count) {
    const Buffers buffers = random_buffers(count, 12, rng);
    int64_t fullest = 0;
    for (int64_t step = -12; step < 24; ++step) {
      int64_t load = 0;
      for (const auto& [first, end, size] : buffers) load += first <= step && step < end ? size : 0;
      fullest = std::max(fullest, load);
    }
    EXPECT_EQ(lower_bound(buffers), fullest);
  }
}

TEST(Packing, LiveBuffersNeverOverlapAndStayAligned) {
  std::mt19937 rng(2);
  for (int count = 1; count < 80; ++count) {
    const Buffers buffers = random_buffers(count, 2 + count % 30, rng);
    for (const auto seconds : std::vector<std::optional<double>>{{}, 0.0, 0.005}) {
      const auto offsets = pack(buffers, seconds);
      EXPECT_GE(checked_peak(buffers, offsets), lower_bound(buffers));
      for (const int64_t offset : offsets) EXPECT_EQ(offset % 64, 0);
    }
  }
}

TEST(Packing, TrainingStepsComeWithinTwoPercentOfTheBound) {
  for (const int layers : {2, 12, 48}) {
    for (const int64_t tokens : {64, 320, 448, 640, 8192}) {
      const Buffers buffers = training_step(layers, tokens);
      EXPECT_LE(checked_peak(buffers, pack(buffers)), 1.02 * lower_bound(buffers))
          << layers << " layers, " << tokens << " tokens";
    }
  }
}

TEST(Packing, GivenTimeItFindsPerfectPackingsThatTheDefaultEffortMisses) {
  std::mt19937 rng(3);
  int missed = 0;
  for (int trial = 0; trial < 4; ++trial) {
    Buffers pieces;
    cut_pinwheels({0, 1000, 1000}, 3, rng, pieces);
    const auto quick = pack(pieces);
    EXPECT_EQ(pack(pieces), quick);
    missed += checked_peak(pieces, quick) > 1000;
    EXPECT_EQ(checked_peak(pieces, pack(pieces, kAmpleSeconds)), 1000);
  }
  EXPECT_GT(missed, 0);
}

TEST(Packing, ExtremeStepsSizesAndSecondsDoNotOverflow) {
  const Buffers buffers{{-kLargest - 1, kLargest, kLargest - 5}, {0, kLargest, 2}, {-1, 1, 3}};
  EXPECT_EQ(lower_bound(buffers), kLargest);
  EXPECT_EQ(checked_peak(buffers, pack(buffers, 1e300)), kLargest);
}

TEST(Packing, BadInputIsAValueErrorThatNamesTheBuffer) {
  for (const Lifetime& bad : Buffers{{5, 4, 64}, {0, 1, -64}, {0, 1, kLargest}}) {
    const Buffers buffers{{0, 1, 64}, bad};
    EXPECT_THAT([&] { pack(buffers); }, ThrowsMessage<ValueError>(HasSubstr("buffer 1")));
    EXPECT_THROW(lower_bound(buffers), ValueError);
  }
  using Limits = std::numeric_limits<double>;
  for (const double seconds : {-1.0, Limits::infinity(), Limits::quiet_NaN()}) {
    EXPECT_THAT([&] { pack({}, seconds); }, ThrowsMessage<ValueError>(HasSubstr("seconds")));
  }
}

}  // namespace
}  // namespace plait::graph
