#include "graph/packing/backtracking.h"

#include <algorithm>
#include <array>
#include <bit>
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
  const auto gain = static_cast<int64_t>((best.peak - problem_.bound) * kLargestGain * random_());
  capacity_ = searches_ % 3 == 0 ? problem_.bound : best.peak - 1 - gain;
  moves_left_ = kLengths[searches_++ % kLengths.size()] * std::ssize(buffers_);
  for (StepState& step : steps_) step.failures = step.failures / failure_weight_ + kFewestFailures;
  failure_weight_ = 1;
  const double size_exponent = random_();
  for (size_t i = 0; i < buffers_.size(); ++i) {
    const auto [first, end, size] = problem_.buffers[i];
    buffers_[i].urgency = (end - first) * std::pow(size, size_exponent) * (2 + random_());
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

  candidates_.clear();
  for (auto each = group.begin(); each != group.end(); ++each) {
    if (buffers_[*each].offset != level || !buffers_[*each].is_free()) continue;
    candidates_.push_back(each);
    for (StepState& step : steps_of(*each)) ++step.candidates;
  }
  const int64_t riskiest = riskiest_of(steps);
  std::erase_if(candidates_, [&](Group::iterator each) {
    return riskiest < problem_.buffers[*each].first || problem_.buffers[*each].end <= riskiest;
  });
  return std::ranges::max(candidates_, {}, [&](Group::iterator each) {
    return buffers_[*each].urgency * snugness(*each, steps);
  });
}

/// Of the steps with candidates, that which has failed most, has fewest, and has least to spare.
int64_t Backtracking::riskiest_of(std::span<const StepState> steps) const {
  int64_t riskiest = 0;
  double highest = 0;
  for (const StepState& step : steps) {
    if (step.candidates == 0) continue;
    const double slack = (capacity_ - step.floor - step.unplaced) + kLeastSlack * capacity_;
    const double risk = step.failures / (step.candidates * slack);
    if (risk <= highest) continue;
    highest = risk;
    riskiest = &step - steps_.data();
  }
  return riskiest;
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
  survey(group, steps, level);
  bool fits = true;
  for (StepState& step : steps) {
    if (step.floor <= capacity_ - step.unplaced) continue;
    fits = false;
    step.failures += failure_weight_;
  }
  if (!fits) failure_weight_ *= kFailureGrowth;
  return fits;
}

/// Finds each step's floor and unplaced bytes, in a time that does not grow with the lifetimes.
void Backtracking::survey(Group group, std::span<StepState> steps, int64_t level) {
  // Entry t of row k bounds the floors of the 2^k steps from t on. Two such spans cover a lifetime.
  const size_t count = steps.size(), rows = std::bit_width(count);
  floors_.assign(rows * count, kNowhere);
  const auto lower = [&](size_t row, size_t step, int64_t floor) {
    floors_[row * count + step] = std::min(floors_[row * count + step], floor);
  };
  for (StepState& step : steps) step = {.failures = step.failures};
  const int64_t start = steps.data() - steps_.data();
  for (const int32_t i : group) {
    const int64_t floor =
        buffers_[i].is_free() ? buffers_[i].offset : lowest_support(group, i, level);
    const size_t first = problem_.buffers[i].first - start, end = problem_.buffers[i].end - start;
    const size_t row = std::bit_width(end - first) - 1;
    lower(row, first, floor);
    lower(row, end - (size_t{1} << row), floor);
    steps[first].unplaced += problem_.buffers[i].size;
    if (end < count) steps[end].unplaced -= problem_.buffers[i].size;
  }
  for (size_t row = rows - 1; row > 0; --row) {
    const size_t half = size_t{1} << (row - 1);
    for (size_t step = 0; step + 2 * half <= count; ++step) {
      lower(row - 1, step, floors_[row * count + step]);
      lower(row - 1, step + half, floors_[row * count + step]);
    }
  }
  for (size_t step = 0; step < count; ++step) {
    steps[step].floor = floors_[step];
    if (step > 0) steps[step].unplaced += steps[step - 1].unplaced;
  }
}

/// A buffer that was refused where it is has to rest on another that is not yet placed.
int64_t Backtracking::lowest_support(Group group, int32_t buffer, int64_t level) const {
  int64_t lowest = kNowhere;
  for (const int32_t other : group) {
    if (problem_.buffers[other].first >= problem_.buffers[buffer].end) break;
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
