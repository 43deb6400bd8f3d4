#include "graph/packing/problem.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace plait::graph {
namespace {

void check(std::span<const Lifetime> buffers) {
  int64_t total = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto [first, end, size] = buffers[i];
    if (end < first) {
      fail<ValueError>("pack: buffer {} ends at step {}, before its first step {}", i, end, first);
    }
    if (size < 0) fail<ValueError>("pack: buffer {} has the negative size {}", i, size);
    // No offset exceeds the total, so nothing later can overflow.
    if (__builtin_add_overflow(total, size, &total)) {
      fail<ValueError>("pack: the sizes up to buffer {} overflow a 64-bit integer", i);
    }
  }
}

/// The last birth before each death. At any other step, what is live is live at one of these too.
std::vector<int64_t> fullest_steps(std::span<const Lifetime> by_first) {
  std::vector<int64_t> steps;
  steps.reserve(by_first.size());
  for (const Lifetime& buffer : by_first) {
    steps.push_back(
        (std::ranges::lower_bound(by_first, buffer.end, {}, &Lifetime::first) - 1)->first);
  }
  std::ranges::sort(steps);
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
  return steps;
}

}  // namespace

PackingProblem::PackingProblem(std::span<const Lifetime> given) {
  check(given);
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].first < given[i].end && given[i].size > 0) origins.push_back(i);
  }
  std::ranges::stable_sort(origins, {}, [&](size_t i) { return given[i].first; });
  for (const size_t i : origins) buffers.push_back(given[i]);

  const std::vector<int64_t> kept = fullest_steps(buffers);
  load.resize(kept.size() + 1);
  for (auto& [first, end, size] : buffers) {
    first = std::ranges::lower_bound(kept, first) - kept.begin();
    end = std::ranges::lower_bound(kept, end) - kept.begin();
    load[first] += size;
    load[end] -= size;
  }
  std::partial_sum(load.begin(), load.end(), load.begin());
  bound = std::ranges::max(load);
  load.pop_back();
}

}  // namespace plait::graph
