#include "boxing/route.h"

#include <gtest/gtest.h>

#include "support/sbps.h"

namespace plait::boxing {
namespace {

Route route_of(const Layout& from, const Layout& to, int rank) {
  return route(Meta({6, 4}, DType::kFloat32, from), to, rank);
}

TEST(Route, RecognisesTheCollectives) {
  const auto kind = [line = Placement::first_ranks(3)](Sbp from, Sbp to) {
    return route_of(Layout(line, {from}), Layout(line, {to}), 1).kind;
  };
  EXPECT_EQ(kind(kParts, kWhole), Kind::kAllReduce);
  EXPECT_EQ(kind(kParts, kRows), Kind::kReduceScatter);
  EXPECT_EQ(kind(kRows, kWhole), Kind::kAllGather);
  EXPECT_EQ(kind(kRows, kColumns), Kind::kAllToAll);
  EXPECT_EQ(kind(kWhole, kRows), Kind::kLocal);
  EXPECT_EQ(kind(kRows, kParts), Kind::kLocal);
}

TEST(Route, KeepsACollectiveWithinItsSubGroup) {
  const Placement grid(DeviceType::kCpu, {0, 1, 2, 3}, {2, 2});
  const Route sum = route_of(Layout(grid, {kParts, kColumns}), Layout(grid, {kWhole, kColumns}), 1);
  EXPECT_EQ(sum.group.str(), "[1, 3]");
  EXPECT_EQ(sum.str(),
            "all_reduce: float32 (6, 4) (partial_sum, split(1)) on ranks [[0, 1], [2, 3]] -> "
            "(broadcast, split(1)) on ranks [[0, 1], [2, 3]]\n"
            "send (6, 2) at (0, 2) to 3\n"
            "add (6, 2) at (0, 2) from 3\n");
}

TEST(Route, ReplicasShareTheAdding) {
  const Placement line = Placement::first_ranks(3);
  const Route sum = route_of(Layout(line, {kParts}), Layout(line, {kWhole}), 0);
  EXPECT_EQ(sum.received_bytes(), 2 * 2 * 96 / 3);
}

TEST(Route, AnEmptyRegionStillSendsItsTag) {
  const Placement line = Placement::first_ranks(2);
  const Route gather =
      route(Meta({1}, DType::kFloat32, Layout(line, {kRows})), Layout(line, {kWhole}), 1);
  ASSERT_EQ(gather.sends.size(), 1);
  EXPECT_EQ(gather.sends[0].block.numel(), 0);
}

}  // namespace
}  // namespace plait::boxing
