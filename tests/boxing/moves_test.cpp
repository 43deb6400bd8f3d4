// Random moves between layouts, on real transports, against element-by-element arithmetic.

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>

#include "boxing/run.h"
#include "support/job.h"

namespace plait::boxing {
namespace {

constexpr int kRanks = 8;

struct Case {
  Meta source;
  Layout target;
};

Case draw_case(int seed) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Dims shape;
  for (int axes = below(4); shape.size() < axes;)
    shape.push_back(below(20) == 0 ? 0 : 1 + below(9));
  const auto draw_placement = [&] {
    const std::vector<Dims> meshes{{1},    {2},    {3},    {5},    {8},      {2, 2},
                                   {2, 3}, {4, 2}, {1, 3}, {3, 1}, {2, 2, 2}};
    const Dims& mesh = meshes[below(static_cast<int>(meshes.size()))];
    std::vector<int> ranks(kRanks);
    std::iota(ranks.begin(), ranks.end(), 0);
    if (below(3) > 0) std::shuffle(ranks.begin(), ranks.end(), random);
    ranks.resize(mesh.product());
    return Placement(DeviceType::kCpu, ranks, mesh);
  };
  const auto draw_layout = [&](const Placement& placement) {
    std::vector<Sbp> sbp(placement.mesh().size());
    for (Sbp& one : sbp) {
      const int choice = below(shape.size() + 2) - 2;
      one = choice >= 0 ? Sbp::split(choice) : choice == -1 ? Sbp::broadcast() : Sbp::partial_sum();
    }
    return Layout(placement, sbp);
  };
  const Placement from = draw_placement(), to = below(2) == 0 ? from : draw_placement();
  return {Meta(shape, DType::kInt64, draw_layout(from)), draw_layout(to)};
}

/// The row-major indices of the elements that a rank holds, found by dealing them out.
std::vector<int64_t> elements_of(const Meta& meta, int rank) {
  if (!meta.placement().contains(rank)) return {};
  const Dims at = meta.placement().coordinates(meta.placement().index_of(rank));
  std::vector<int64_t> elements{0};
  for (int axis = 0; axis < meta.ndim(); ++axis) {
    std::vector<int64_t> mine(meta.shape()[axis]);
    std::iota(mine.begin(), mine.end(), 0);
    for (int m = 0; m < at.size(); ++m) {
      if (meta.layout()[m] != Sbp::split(axis)) continue;
      std::vector<int64_t> counts(meta.placement().mesh()[m]);
      for (size_t i = 0; i < mine.size(); ++i) ++counts[i % counts.size()];
      const auto first = mine.begin() + std::accumulate(&counts[0], &counts[at[m]], int64_t{0});
      mine = std::vector(first, first + counts[at[m]]);
    }
    std::vector<int64_t> deeper;
    for (int64_t outer : elements) {
      for (int64_t i : mine) deeper.push_back(outer * meta.shape()[axis] + i);
    }
    elements = deeper;
  }
  return elements;
}

/// Numbers a rank by its coordinates along the mesh axes that have `sbp`.
int64_t index_along(const Layout& layout, int rank, Sbp sbp) {
  const Dims at = layout.placement().coordinates(layout.placement().index_of(rank));
  int64_t index = 0;
  for (int m = 0; m < at.size(); ++m) {
    if (layout[m] == sbp) index = index * layout.placement().mesh()[m] + at[m];
  }
  return index;
}

int64_t addend(int64_t element, int64_t part) {
  return static_cast<int64_t>(mix(element, part) % 2001) - 1000;
}

std::vector<int64_t> source_region(const Meta& meta, int rank) {
  std::vector<int64_t> values = elements_of(meta, rank);
  for (int64_t& value : values) {
    value = addend(value, index_along(meta.layout(), rank, Sbp::partial_sum()));
  }
  return values;
}

/// The whole value that each set of replicas adds up to.
std::map<int64_t, std::vector<int64_t>> wholes_of(const Meta& meta,
                                                  const std::vector<std::vector<int64_t>>& held) {
  std::map<int64_t, std::vector<int64_t>> wholes;
  for (int rank : meta.placement().ranks()) {
    std::vector<int64_t>& whole = wholes[index_along(meta.layout(), rank, Sbp::broadcast())];
    whole.resize(meta.shape().product());
    const std::vector<int64_t> elements = elements_of(meta, rank);
    for (size_t i = 0; i < elements.size(); ++i) whole[elements[i]] += held[rank].at(i);
  }
  return wholes;
}

void check_byte_bound(const Case& move, int rank) {
  if (move.source.layout().has_partial() || move.target.has_partial()) return;
  const std::vector<int64_t> has = elements_of(move.source, rank);
  std::vector<int64_t> lacks;
  std::ranges::set_difference(elements_of(move.source.with(move.target), rank), has,
                              std::back_inserter(lacks));
  EXPECT_EQ(plan(move.source, move.target, rank).received_bytes(), 8 * std::ssize(lacks));
}

void check_moves(TransportKind kind, int first_seed, int count, bool delays) {
  std::vector results(count, std::vector<std::vector<int64_t>>(kRanks));
  const auto verdict = run_members(kRanks, kind, [&](const JobConfig& config) {
    Member member(config);
    Transport transport(member);
    const auto stream = delays ? std::make_unique<Stream>(std::chrono::microseconds(50))
                               : std::make_unique<Stream>();
    for (int i = 0; i < count; ++i) {
      const auto [source, target] = draw_case(first_seed + i);
      const Plan mine = plan(source, target, config.rank);
      std::vector<int64_t> input = source_region(source, config.rank);
      std::vector<int64_t>& output = results[i][config.rank];
      const bool in_place = i % 2 == 0 && mine.holds_target && mine.can_run_in_place();
      output = in_place ? input : std::vector<int64_t>(mine.target_region.numel(), 12345);
      const TensorId id{static_cast<Digest>(i), mine.holds_source ? Digest{77} : Digest{0}};
      Move move{&mine,
                View::dense(in_place ? output.data() : input.data(), DType::kInt64,
                            region(source, config.rank).size),
                View::dense(output.data(), DType::kInt64, region(mine.target, config.rank).size),
                id};
      run(transport, *stream, {&move, 1}, {"test", nullptr}).wait();
      if (mine.holds_target) {
        EXPECT_EQ(move.id.value, 77) << mine.str();
      }
    }
  });
  ASSERT_FALSE(verdict);

  for (int i = 0; i < count; ++i) {
    const Case move = draw_case(first_seed + i);
    SCOPED_TRACE(move.source.str() + " -> " + move.target.str());
    std::vector<std::vector<int64_t>> inputs(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      inputs[rank] = source_region(move.source, rank);
      check_byte_bound(move, rank);
    }
    const std::vector<int64_t> expected = wholes_of(move.source, inputs).at(0);
    for (const auto& [replica, whole] : wholes_of(move.source.with(move.target), results[i])) {
      ASSERT_EQ(whole, expected);
    }
  }
}

TEST(Moves, AreExactAndWithinTheByteBoundOnSharedMemory) {
  check_moves(TransportKind::kSharedMemory, 0, 5000, false);
}

TEST(Moves, AreExactOverTcp) { check_moves(TransportKind::kTcp, 10000, 500, false); }

TEST(Moves, AreExactOnAStreamThatRunsLate) {
  check_moves(TransportKind::kSharedMemory, 20000, 300, true);
}

}  // namespace
}  // namespace plait::boxing
