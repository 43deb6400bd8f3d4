#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "graph/packing/problem.h"

namespace plait::graph {

/// A depth-first search for a packing under a given capacity, for small and tight problems.
///
/// Buffers are placed in order of offset, each as low as it can lie; any packing can be brought to
/// that form. A search that goes wrong early does not recover, so each is short, and the next
/// starts with the steps at which the earlier ones ran out of room.
class Backtracking {
 public:
  using Clock = std::chrono::steady_clock;

  /// One move looks at every buffer, and each buffer takes a stack frame.
  static constexpr size_t kMaxBuffers = 2000;

  Backtracking(const PackingProblem& problem, Clock::time_point deadline);

  /// Searches briefly for a packing lower than `best`, and replaces it if there is one.
  void improve(Packing& best);

 private:
  /// Unplaced buffers, in order of `first`.
  using Group = std::span<int32_t>;

  struct BufferState {
    int64_t offset = 0;    // the top of what is placed during its life
    int64_t refused = -1;  // it has been tried at this offset
    double urgency = 0;

    bool is_free() const { return offset > refused; }
  };
  struct StepState {
    int64_t floor = 0;       // no unplaced buffer can start lower
    int64_t unplaced = 0;    // bytes
    int32_t candidates = 0;  // buffers that could be placed next
    double failures = 1;
  };

  bool place_all(Group group);
  bool place_connected(Group group);
  bool place_first(Group group, Group::iterator chosen);
  std::optional<Group::iterator> choose(Group group);
  int64_t riskiest_of(std::span<const StepState> steps) const;
  double snugness(int32_t buffer, std::span<const StepState> steps) const;
  bool has_room(Group group, std::span<StepState> steps, int64_t level);
  void survey(Group group, std::span<StepState> steps, int64_t level);
  int64_t lowest_support(Group group, int32_t buffer, int64_t level) const;
  std::span<StepState> steps_of(int32_t buffer);
  bool meet(int32_t a, int32_t b) const;

  const PackingProblem& problem_;
  Clock::time_point deadline_;
  Random random_;
  int64_t searches_ = 0, moves_left_ = 0, capacity_ = 0;
  double failure_weight_ = 1;
  std::vector<BufferState> buffers_;
  std::vector<StepState> steps_;
  std::vector<std::pair<int64_t*, int64_t>> undo_;  // fields of `buffers_`, and their old values
  std::vector<int64_t> offsets_;
  // Kept only so that a move allocates nothing.
  std::vector<int64_t> floors_;
  std::vector<Group::iterator> candidates_;
};

}  // namespace plait::graph
