// What crosses between machines, and in how many messages and rounds.

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>

#include "boxing/route.h"
#include "support/sbps.h"

namespace plait::boxing {
namespace {

Placement on(std::vector<int> ranks, Dims mesh = {}) {
  if (mesh.empty()) mesh = {std::ssize(ranks)};
  return {DeviceType::kCpu, std::move(ranks), mesh};
}

struct Traffic {
  /// Bytes from one machine to another, and to and from each rank.
  std::map<std::pair<int, int>, int64_t> between;
  std::vector<int64_t> sent, received;
  /// The most of any rank.
  size_t rounds = 0, messages = 0;
  int64_t scratch = 0;

  int64_t crossing() const {
    int64_t sum = 0;
    for (const auto& [pair, bytes] : between) sum += bytes;
    return sum;
  }
};

/// Of a matrix of bytes with that many rows of `width`.
Traffic traffic_of(const std::vector<int>& machines, const Layout& from, const Layout& to,
                   int64_t rows, int64_t width) {
  const Meta source({rows, width}, DType::kUInt8, from);
  Traffic traffic{.sent = std::vector<int64_t>(machines.size())};
  for (int rank = 0; rank < std::ssize(machines); ++rank) {
    const Route mine = route(source, to, rank, [&](int one) { return machines.at(one); });
    size_t rounds = 0, messages = 0;
    for (const Round& round : mine.schedule.rounds) {
      rounds += !round.sends.empty() || !round.receives.empty();
      messages += round.sends.size();
      for (const Hop& hop : round.sends) {
        traffic.sent[rank] += hop.block.numel();
        if (machines[hop.peer] == machines[rank] || hop.block.numel() == 0) continue;
        traffic.between[{machines[rank], machines[hop.peer]}] += hop.block.numel();
      }
    }
    traffic.received.push_back(mine.received_bytes());
    traffic.rounds = std::max(traffic.rounds, rounds);
    traffic.messages = std::max(traffic.messages, messages);
    traffic.scratch = std::max(traffic.scratch, mine.schedule.scratch_bytes);
  }
  return traffic;
}

std::vector<int> machines_of(int ranks, int each) {
  std::vector<int> machines(ranks);
  for (int rank = 0; rank < ranks; ++rank) machines[rank] = rank / each;
  return machines;
}

TEST(Levels, EachByteCrossesOnceOnUnevenMachinesAndInSubGroups) {
  const std::vector<std::vector<int>> clusters{{0, 0, 0, 0, 1, 1, 1, 1},
                                               {0, 0, 0, 0, 0, 0, 0, 1},
                                               {0, 0, 0, 1, 2, 2, 2, 2},
                                               {0, 1, 2, 0, 1, 2, 0, 1}};
  for (const std::vector<int>& machines : clusters) {
    for (const Placement& group : {Placement::first_ranks(8), on({7, 1, 2, 4, 0, 6})}) {
      std::set<int> used;
      for (int rank : group.ranks()) used.insert(machines[rank]);
      const int64_t others = std::ssize(used) - 1;
      for (const int64_t width : {2, 1 << 20}) {
        SCOPED_TRACE(testing::PrintToString(machines) + group.str() + std::to_string(width));
        const int64_t bytes = 24 * width;
        const auto check = [&](const Layout& from, Sbp to, int64_t times) {
          const Traffic traffic = traffic_of(machines, from, Layout(group, {to}), 24, width);
          EXPECT_EQ(traffic.crossing(), times * others * bytes) << from.str() << to.str();
          for (const auto& [pair, crossed] : traffic.between) EXPECT_LE(crossed, bytes);
        };
        check(Layout(group, {kParts}), kWhole, 2);
        check(Layout(group, {kParts}), kRows, 1);
        check(Layout(group, {kRows}), kWhole, 1);
        check(Layout(on({1}), {kWhole}), kWhole, 1);
        check(Layout(on({2, 7, 0}), {kRows}), kWhole, 1);
      }
    }
  }
}

TEST(Levels, GroupsThatMoveTheSameBytesShareTheCrossing) {
  const std::vector<int> machines = machines_of(8, 4);
  const Placement grid = on({0, 1, 2, 3, 4, 5, 6, 7}, {2, 4});
  for (const int64_t width : {2, 1 << 20}) {
    const auto crossings = [&](const Layout& from, const Layout& to) {
      const int64_t bytes = 24 * width;
      return static_cast<double>(traffic_of(machines, from, to, 24, width).crossing()) /
             static_cast<double>(bytes);
    };
    const Layout everywhere = Layout::broadcast(grid);
    EXPECT_EQ(crossings(Layout(grid, {kRows, kWhole}), everywhere), 1);
    EXPECT_EQ(crossings(Layout(grid, {kParts, kWhole}), everywhere), 2);
    EXPECT_EQ(crossings(Layout(grid, {kParts, kWhole}), Layout(grid, {kRows, kWhole})), 1);
    EXPECT_EQ(crossings(Layout(grid, {kWhole, kParts}), everywhere), 0);
    // From one stage of a pipeline to the next, and to ranks that have a replica next door.
    const Layout stage = Layout::broadcast(on({4, 5, 6, 7}));
    EXPECT_EQ(crossings(Layout::broadcast(on({0, 1, 2, 3})), stage), 1);
    EXPECT_EQ(crossings(Layout(on({0, 1, 2, 3}), {kParts}), stage), 1);
    EXPECT_EQ(crossings(Layout::broadcast(on({0, 4})), everywhere), 0);
  }
}

TEST(Levels, ALargeMoveLoadsAllRanksAndMachinesAlike) {
  constexpr int64_t kWidth = 1 << 24, kBytes = 64 * kWidth;
  const Placement all = Placement::first_ranks(32);
  for (const int each : {1, 4, 32}) {
    const auto check = [&](const Layout& from, Sbp to, int64_t times) {
      SCOPED_TRACE(from.str() + to.str() + std::to_string(each));
      const Traffic traffic =
          traffic_of(machines_of(32, each), from, Layout(all, {to}), 64, kWidth);
      EXPECT_LE(std::ranges::max(traffic.sent), times * kBytes);
      EXPECT_LE(std::ranges::max(traffic.received), times * kBytes);
      EXPECT_LE(traffic.rounds, 4);
      EXPECT_LE(traffic.scratch, kScratchBytes);
      std::map<int, int64_t> leaving;
      for (const auto& [pair, bytes] : traffic.between) leaving[pair.first] += bytes;
      for (const auto& [machine, bytes] : leaving) EXPECT_LE(bytes, times * kBytes);
    };
    check(Layout(all, {kParts}), kWhole, 2);
    check(Layout(all, {kParts}), kRows, 1);
    check(Layout(all, {kRows}), kWhole, 1);
    check(Layout(on({5}), {kWhole}), kWhole, each == 4 ? 3 : 2);
  }
}

TEST(Levels, ALargeSumForOneRankLoadsNoRankWithEveryAddend) {
  constexpr int64_t kWidth = 1 << 24, kBytes = 64 * kWidth;
  const Layout parts(Placement::first_ranks(32), {kParts});
  for (const int each : {1, 4, 16, 32}) {
    SCOPED_TRACE(each);
    const Traffic traffic =
        traffic_of(machines_of(32, each), parts, Layout(on({5}), {kWhole}), 64, kWidth);
    EXPECT_LE(std::ranges::max(traffic.sent), kBytes);
    EXPECT_LE(std::ranges::max(traffic.received), 2 * kBytes);
    EXPECT_LE(traffic.scratch, kScratchBytes);
    std::map<int, int64_t> entering;
    for (const auto& [pair, bytes] : traffic.between) entering[pair.second] += bytes;
    for (const auto& [machine, bytes] : entering) EXPECT_LE(bytes, 2 * kBytes);
    EXPECT_LE(traffic.crossing(), (each == 16 ? 1 : 32 / each) * kBytes);
  }
}

TEST(Levels, ASmallMoveTakesALogarithmOfRoundsAndMessages) {
  constexpr int kRanks = 100, kLogarithm = 7;
  const Placement all = Placement::first_ranks(kRanks);
  for (const int each : {1, 8, kRanks}) {
    const auto check = [&](const Layout& from, Sbp to, size_t times) {
      SCOPED_TRACE(from.str() + to.str() + std::to_string(each));
      const Traffic traffic =
          traffic_of(machines_of(kRanks, each), from, Layout(all, {to}), 200, 4);
      // On several machines, a rank's neighbours are served before the crossing and after it.
      const size_t rounds = times * (kLogarithm + (each == 8 ? 3 : 0));
      EXPECT_LE(traffic.rounds, rounds);
      EXPECT_LE(traffic.messages, 2 * rounds);
    };
    check(Layout(all, {kParts}), kWhole, 2);
    check(Layout(all, {kParts}), kRows, 1);
    check(Layout(all, {kRows}), kWhole, 1);
    check(Layout(on({5}), {kWhole}), kWhole, 1);
  }
}

TEST(Levels, AMoveOnGpusKeepsTheDirectRoute) {
  const Placement gpus = Placement::first_ranks(16, DeviceType::kCuda);
  const Meta parts({64}, DType::kFloat32, Layout(gpus, {kParts}));
  const Route sum = route(parts, Layout::broadcast(gpus), 3, [](int rank) { return rank / 4; });
  EXPECT_FALSE(sum.schedule.is_relayed);
  EXPECT_EQ(sum.received_bytes(), 2 * 15 * 16);
}

}  // namespace
}  // namespace plait::boxing
