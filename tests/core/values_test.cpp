#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "core/error.h"
#include "core/region.h"
#include "core/view.h"
#include "support/sbps.h"

namespace plait {
namespace {

using testing::ElementsAre;

std::vector<int64_t> rows_by_rank(const Meta& meta, int ranks) {
  std::vector<int64_t> rows(ranks);
  for (int rank = 0; rank < ranks; ++rank) rows[rank] = region(meta, rank).size[0];
  return rows;
}

TEST(Region, TheFirstPartsOfAnUnevenSplitAreLonger) {
  const Layout line(Placement::first_ranks(4), {kRows});
  EXPECT_THAT(rows_by_rank(Meta({10}, DType::kInt8, line), 5), ElementsAre(3, 3, 2, 2, 0));
  EXPECT_THAT(rows_by_rank(Meta({2}, DType::kInt8, line), 4), ElementsAre(1, 1, 0, 0));
}

TEST(Region, EachMeshAxisCutsThePieceOfTheOneBefore) {
  const Layout grid(Placement(DeviceType::kCpu, {0, 1, 2, 3}, {2, 2}), {kRows, kRows});
  const Meta meta({10}, DType::kInt8, grid);
  EXPECT_THAT(rows_by_rank(meta, 4), ElementsAre(3, 2, 3, 2));
  EXPECT_EQ(region(meta, 3).offset, Dims{8});
}

TEST(Region, TheListedOrderOfRanksCounts) {
  const Meta meta({3}, DType::kInt8, Layout(Placement(DeviceType::kCpu, {1, 0}, {2}), {kRows}));
  EXPECT_EQ(region(meta, 1), (Region{{0}, {2}}));
  EXPECT_EQ(region(meta, 0), (Region{{2}, {1}}));
}

TEST(Placement, DiffersByOrderAndMesh) {
  const Placement line(DeviceType::kCpu, {0, 1}, {2}), row(DeviceType::kCpu, {0, 1}, {1, 2});
  EXPECT_EQ(line, Placement::first_ranks(2));
  EXPECT_NE(line, row);
  EXPECT_NE(line.digest(), Placement(DeviceType::kCpu, {1, 0}, {2}).digest());
  EXPECT_EQ(row.str(), "[[0, 1]]");
  EXPECT_THROW(Placement(DeviceType::kCpu, {0, 0}, {2}), Error);
}

TEST(Meta, RefusesImpossibleShapes) {
  EXPECT_THROW(Meta({2, -1}, DType::kFloat32), Error);
  EXPECT_THROW(Meta({int64_t{1} << 31, int64_t{1} << 31}, DType::kFloat32), Error);
  EXPECT_THROW(Meta({}, DType::kFloat32, Layout(Placement::first_ranks(2), {kRows})), Error);
}

std::vector<int64_t> offsets_of(const View& view) {
  std::vector<int64_t> offsets{0};
  for (int axis = 0; axis < view.ndim(); ++axis) {
    std::vector<int64_t> longer;
    for (int64_t offset : offsets) {
      for (int64_t i = 0; i < view.shape[axis]; ++i)
        longer.push_back(offset + i * view.strides[axis]);
    }
    offsets = longer;
  }
  return offsets;
}

TEST(View, IsReshapedExactlyWhenStridesCanExpressIt) {
  std::mt19937 random(1);
  const auto factors_of_24 = [&] {
    Dims shape = Dims::filled(1 + static_cast<int>(random() % 4), 1);
    for (int factor : {2, 2, 2, 3}) shape[static_cast<int>(random() % shape.size())] *= factor;
    return shape;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    View view = View::dense(nullptr, DType::kInt8, factors_of_24());
    view.strides[static_cast<int>(random() % view.ndim())] *= static_cast<int64_t>(random() % 3);
    const Dims target = factors_of_24();
    // The only strides that could work are the steps between first neighbours.
    const std::vector<int64_t> offsets = offsets_of(view);
    View candidate = View::dense(nullptr, DType::kInt8, target);
    for (int axis = 0; axis < target.size(); ++axis) {
      if (target[axis] > 1) candidate.strides[axis] = offsets[candidate.strides[axis]];
    }
    const std::optional<View> reshaped = view.reshaped(target);
    ASSERT_EQ(reshaped.has_value(), offsets_of(candidate) == offsets);
    ASSERT_EQ(offsets_of(reshaped.value_or(view)), offsets);
  }
}

}  // namespace
}  // namespace plait
