#pragma once

#include <cstdint>
#include <vector>

#include "graph/packing/problem.h"
#include "graph/packing/skyline.h"

namespace plait::graph {

/// Packs everything again and again, and makes whatever stuck out more urgent the next time.
///
/// A buffer's urgency is the sum of the weights of its steps, times a factor of its own. Where the
/// factors are equal a lifetime thus goes below those inside it, which is best if they all nest.
class Reordering {
 public:
  explicit Reordering(const PackingProblem& problem);

  /// Packs once, and replaces `best` if that is empty or higher.
  void improve(Packing& best);

 private:
  void reset_weights();
  void raise_weights(int64_t target);

  const PackingProblem& problem_;
  Skyline skyline_;
  Random random_;
  int64_t passes_ = 0;
  std::vector<int64_t> weights_;  // of each step
  std::vector<double> factors_;   // of each buffer
  Packing last_;
};

}  // namespace plait::graph
