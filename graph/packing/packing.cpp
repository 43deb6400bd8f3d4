#include "graph/packing/packing.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/error.h"
#include "graph/packing/backtracking.h"
#include "graph/packing/problem.h"
#include "graph/packing/reordering.h"

namespace plait::graph {
namespace {

using Clock = Backtracking::Clock;

// The default effort. Any problem may take the usual passes. One that is still over 1% above its
// bound may take more, the more the smaller it is.
constexpr int64_t kUsualPasses = 32, kMostPasses = 1024, kMostPlacements = 150'000;
// After so many placements, a waste of one part in ten thousand is not worth another pass.
constexpr int64_t kPlacementsForLastBytes = 32'000;
// Of the time, where both searches apply. Reordering finds most of what it ever will early on.
constexpr int kBacktrackingShare = 4;
// Longer would overflow the clock.
constexpr double kMostSeconds = 1e9;

Packing search_by_count(const PackingProblem& problem) {
  const int64_t most_passes = std::min(kMostPasses, kMostPlacements / std::ssize(problem.buffers));
  Reordering reordering(problem);
  Packing best;
  for (int64_t passes = 1;; ++passes) {
    reordering.improve(best);
    const int64_t waste = best.peak - problem.bound;
    const bool is_close = waste <= problem.bound / 100;
    const bool is_negligible = waste <= problem.bound / 10'000 &&
                               passes * std::ssize(problem.buffers) >= kPlacementsForLastBytes;
    if (waste == 0 || is_negligible) return best;
    if (passes >= kUsualPasses && (is_close || passes >= most_passes)) return best;
  }
}

Packing search_until(const PackingProblem& problem, Clock::time_point deadline) {
  Reordering reordering(problem);
  Backtracking backtracking(problem, deadline);
  const bool is_small = problem.buffers.size() <= Backtracking::kMaxBuffers;
  Packing best;
  reordering.improve(best);
  Clock::duration credit{};  // the time that backtracking has earned
  for (int64_t passes = 1; best.peak > problem.bound;) {
    const auto start = Clock::now();
    if (start >= deadline) break;
    if (is_small && passes >= kUsualPasses && credit.count() > 0) {
      backtracking.improve(best);
      credit -= Clock::now() - start;
    } else {
      reordering.improve(best);
      ++passes;
      credit += kBacktrackingShare * (Clock::now() - start);
    }
  }
  return best;
}

}  // namespace

std::vector<int64_t> pack(std::span<const Lifetime> buffers, std::optional<double> seconds) {
  if (seconds && !(std::isfinite(*seconds) && *seconds >= 0)) {
    fail<ValueError>("pack: seconds must be finite and not negative, got {}", *seconds);
  }
  const std::chrono::duration<double> allowed(std::min(seconds.value_or(0), kMostSeconds));
  const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(allowed);
  const PackingProblem problem(buffers);
  std::vector<int64_t> offsets(buffers.size());
  if (problem.buffers.empty()) return offsets;
  const Packing best = seconds ? search_until(problem, deadline) : search_by_count(problem);
  for (size_t i = 0; i < best.offsets.size(); ++i) offsets[problem.origins[i]] = best.offsets[i];
  return offsets;
}

int64_t lower_bound(std::span<const Lifetime> buffers) { return PackingProblem(buffers).bound; }

}  // namespace plait::graph
