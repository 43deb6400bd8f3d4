#include "graph/packing/reordering.h"

#include <algorithm>
#include <numeric>

namespace plait::graph {
namespace {

// The weights grow until they say nothing, and would overflow in the end.
constexpr int64_t kPassesToReset = 256;
// Weights are whole numbers, so that a difference of their running sums is exact.
constexpr double kIdleWeight = 16, kFullWeight = 1 << 14, kMaxWeight = 1U << 31;

}  // namespace

Reordering::Reordering(const PackingProblem& problem)
    : problem_(problem),
      skyline_(problem.buffers, problem.steps()),
      weights_(problem.steps()),
      factors_(problem.buffers.size()),
      last_{std::vector<int64_t>(problem.buffers.size())} {}

void Reordering::improve(Packing& best) {
  if (passes_++ % kPassesToReset == 0) reset_weights();
  std::vector<int64_t> before(weights_.size() + 1);
  std::partial_sum(weights_.begin(), weights_.end(), before.begin() + 1);
  std::vector<double> urgency = factors_;
  for (size_t i = 0; i < urgency.size(); ++i) {
    const Lifetime& buffer = problem_.buffers[i];
    urgency[i] *= static_cast<double>(before[buffer.end] - before[buffer.first]);
  }
  last_.peak = skyline_.pack(urgency, last_.offsets);
  if (best.offsets.empty() || last_.peak < best.peak) best = last_;
  if (best.peak > problem_.bound) raise_weights(std::midpoint(problem_.bound, best.peak));
}

void Reordering::reset_weights() {
  // A gap costs nothing at a step with room to spare, so the fullest steps weigh by far the most.
  for (size_t step = 0; step < weights_.size(); ++step) {
    const double fullness = static_cast<double>(problem_.load[step]) / problem_.bound;
    const double squared = fullness * fullness;
    weights_[step] = kIdleWeight + kFullWeight * (squared * squared) * (squared * squared);
  }
  for (size_t i = 0; i < factors_.size(); ++i) {
    factors_[i] = static_cast<double>(problem_.buffers[i].size);
  }
}

void Reordering::raise_weights(int64_t target) {
  std::vector<int64_t> excess(weights_.size() + 1);
  for (size_t i = 0; i < factors_.size(); ++i) {
    const auto [first, end, size] = problem_.buffers[i];
    const int64_t above = std::min(size, last_.offsets[i] + size - target);
    if (above <= 0) continue;
    factors_[i] *= 1 + 2 * random_();
    excess[first] += above;
    excess[end] -= above;
  }
  std::partial_sum(excess.begin(), excess.end(), excess.begin());
  for (size_t step = 0; step < weights_.size(); ++step) {
    const double share = static_cast<double>(excess[step]) / (last_.peak - target);
    weights_[step] = std::min(kMaxWeight, weights_[step] * (1 + share));
  }
}

}  // namespace plait::graph
