#include "graph/packing_backtracking.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace plait::graph {
namespace {

constexpr int64_t kNowhere = std::numeric_limits<int64_t>::max();
// The lengths of the searches in turn, in moves a buffer.
constexpr std::array<int64_t, 8> kLengths{2, 5, 2, 5, 2, 5, 2, 20};
// The most that a search short of the bound tries to gain, as a share of the best packing's waste.
constexpr double kLargestGain = 0.3;
// What an edge that lines up with a neighbour multiplies the urgency by.
constexpr double kFlushBonus = 10;
// Each failure counts this much more than the one before, so that old ones fade.
constexpr double kFailureGrowth = 1.01;
constexpr double kFewestFailures = 1e-3;
// As a share of the capacity. It keeps steps with no room to spare comparable.
constexpr double kLeastSlack = 0.02;

}  // namespace

Backtracking::Backtracking(const PackingProblem& problem, Clock::time_point deadline)
    : problem_(problem),
      deadline_(deadline),
      buffers_(problem.buffers.size()),
      steps_(problem.steps()),
      offsets_(problem.buffers.size()) {}

void Backtracking::improve(Packing& best) {
  // The bound itself is often the easiest to meet, since wrong moves fail soonest under it.
  const auto gain = static_cast<int64_t>((best.peak - problem_.bound) * kLargestGain * dice_());
  capacity_ = searches_ % 3 == 0 ? problem_.bound : best.peak - 1 - gain;
  moves_left_ = kLengths[searches_++ % kLengths.size()] * std::ssize(buffers_);
  for (StepState& step : steps_) step.failures = step.failures / failure_weight_ + kFewestFailures;
  failure_weight_ = 1;
  const double size_exponent = dice_();
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto [first, end, size] = problem_.buffers[i];
    buffers_[i].urgency = (end - first) * std::pow(size, size_exponent) * (2 + dice_());
  }

  std::vector<int32_t> all(buffers_.size());
  std::iota(all.begin(), all.end(), 0);
  if (!place_all(all)) return;
  best = {offsets_};
  for (const int32_t i : all)
    best.peak = std::max(best.peak, offsets_[i] + problem_.buffers[i].size);
}

/// Groups that share no step are searched apart, so a failure in one never revisits the other.
bool Backtracking::place_all(Group group) {
  if (group.empty()) return true;
  int64_t end = problem_.buffers[group[0]].end;
  for (size_t i = 1; i < group.size(); ++i) {
    if (problem_.buffers[group[i]].first >= end) {
      const Group before = group.first(i), after = group.subspan(i);
      return before.size() <= after.size() ? place_connected(before) && place_all(after)
                                           : place_all(after) && place_connected(before);
    }
    end = std::max(end, problem_.buffers[group[i]].end);
  }
  return place_connected(group);
}

/// Leaves `buffers_` and the group as they were. On success the answer is in `offsets_`.
bool Backtracking::place_connected(Group group) {
  const auto undo_to = [&](size_t size) {
    for (; undo_.size() > size; undo_.pop_back()) *undo_.back().first = undo_.back().second;
  };
  const size_t at_start = undo_.size();
  bool is_placed = false;
  while (!is_placed && moves_left_-- > 0 && Clock::now() < deadline_) {
    const auto chosen = choose(group);
    if (!chosen) break;
    const size_t before_move = undo_.size();
    is_placed = place_first(group, *chosen);
    undo_to(before_move);
    BufferState& tried = buffers_[**chosen];
    undo_.emplace_back(&tried.refused, std::exchange(tried.refused, tried.offset));
  }
  undo_to(at_start);
  return is_placed;
}

bool Backtracking::place_first(Group group, Group::iterator chosen) {
  const int32_t buffer = *chosen;
  offsets_[buffer] = buffers_[buffer].offset;
  const int64_t top = offsets_[buffer] + problem_.buffers[buffer].size;
  std::rotate(group.begin(), chosen, chosen + 1);
  for (const int32_t other : group.subspan(1)) {
    int64_t& offset = buffers_[other].offset;
    if (offset < top && meet(buffer, other))
      undo_.emplace_back(&offset, std::exchange(offset, top));
  }
  const bool is_placed = place_all(group.subspan(1));
  std::rotate(group.begin(), group.begin() + 1, chosen + 1);
  return is_placed;
}

/// The most urgent of the lowest buffers at the step that is likeliest to fail, if there is hope.
std::optional<Backtracking::Group::iterator> Backtracking::choose(Group group) {
  int64_t level = kNowhere, end = 0;
  for (const int32_t i : group) {
    if (buffers_[i].is_free()) level = std::min(level, buffers_[i].offset);
    end = std::max(end, problem_.buffers[i].end);
  }
  const auto steps = std::span(steps_).first(end).subspan(problem_.buffers[group[0]].first);
  if (level == kNowhere || !has_room(group, steps, level)) return {};

  const auto is_candidate = [&](int32_t i) {
    return buffers_[i].is_free() && buffers_[i].offset == level;
  };
  for (const int32_t i : group) {
    if (!is_candidate(i)) continue;
    for (StepState& step : steps_of(i)) ++step.candidates;
  }
  const auto risk = [&](const StepState& step) {
    if (step.candidates == 0) return 0.0;
    const double slack = static_cast<double>(capacity_ - step.floor - step.unplaced) / capacity_;
    return step.failures / (step.candidates * (slack + kLeastSlack));
  };
  const int64_t riskiest = &*std::ranges::max_element(steps, {}, risk) - steps_.data();
  return std::ranges::max_element(group, {}, [&](int32_t i) {
    const bool is_live =
        problem_.buffers[i].first <= riskiest && riskiest < problem_.buffers[i].end;
    return is_live && is_candidate(i) ? buffers_[i].urgency * snugness(i, steps) : 0;
  });
}

/// A buffer that touches the side of its valley leaves no sliver there, and one as high as that
/// side leaves a wider shelf for the next.
double Backtracking::snugness(int32_t buffer, std::span<const StepState> steps) const {
  const auto [first, end, size] = problem_.buffers[buffer];
  const int64_t offset = buffers_[buffer].offset, start = steps.data() - steps_.data();
  double bonus = 1;
  for (const int64_t beside : {first - 1 - start, end - start}) {
    const int64_t side = beside < 0 || beside >= std::ssize(steps) ? kNowhere : steps[beside].floor;
    if (side > offset) bonus *= kFlushBonus;
    if (side == offset + size) bonus *= kFlushBonus;
  }
  return bonus;
}

/// Whether at every step the unplaced bytes fit above the lowest place that any of them can take.
bool Backtracking::has_room(Group group, std::span<StepState> steps, int64_t level) {
  for (StepState& step : steps) step = {.floor = kNowhere, .failures = step.failures};
  for (const int32_t i : group) {
    const int64_t floor =
        buffers_[i].is_free() ? buffers_[i].offset : lowest_support(group, i, level);
    const int64_t size = problem_.buffers[i].size;
    for (StepState& step : steps_of(i)) {
      step.floor = std::min(step.floor, floor);
      step.unplaced += size;
    }
  }
  bool fits = true;
  for (StepState& step : steps) {
    if (step.floor <= capacity_ - step.unplaced) continue;
    fits = false;
    step.failures += failure_weight_;
  }
  if (!fits) failure_weight_ *= kFailureGrowth;
  return fits;
}

/// A buffer that was refused where it is has to rest on another that is not yet placed.
int64_t Backtracking::lowest_support(Group group, int32_t buffer, int64_t level) const {
  int64_t lowest = kNowhere;
  for (const int32_t other : group) {
    if (other == buffer || !meet(buffer, other)) continue;
    lowest =
        std::min(lowest, std::max(level, buffers_[other].offset) + problem_.buffers[other].size);
  }
  return std::max(lowest, buffers_[buffer].offset + 1);
}

std::span<Backtracking::StepState> Backtracking::steps_of(int32_t buffer) {
  const Lifetime& life = problem_.buffers[buffer];
  return std::span(steps_).subspan(life.first, life.end - life.first);
}

bool Backtracking::meet(int32_t a, int32_t b) const {
  const auto& all = problem_.buffers;
  return all[a].first < all[b].end && all[b].first < all[a].end;
}

}  // namespace plait::graph
