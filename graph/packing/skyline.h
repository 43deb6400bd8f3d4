#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/packing/packing.h"

namespace plait::graph {

/// Packs from the bottom up. Each valley in the outline of what is placed takes the most urgent
/// buffer whose lifetime lies within it, or is given up and raised to its lower neighbour. Some
/// order of urgency gives the best packing, so a search needs to vary nothing else.
class Skyline {
 public:
  /// No buffer may be empty, and all lie within the steps from 0 to `steps`.
  Skyline(std::span<const Lifetime> buffers, int64_t steps);

  /// Writes every buffer's offset, and returns the highest end. Urgencies are above zero.
  int64_t pack(std::span<const double> urgency, std::span<int64_t> offsets);

 private:
  /// A buffer, in a k-d tree over (first, end). The children of node i are 2i + 1 and 2i + 2.
  struct Node {
    int32_t buffer, first, end;
    int32_t min_first, max_first, min_end, max_end;  // of the subtree
    int32_t most_urgent;                             // the node of the subtree with `max_urgency`
    double urgency, max_urgency;                     // zero once placed
  };
  struct Choice {
    int32_t node = -1;
    double urgency = 0;
  };

  void build(size_t node, std::span<int32_t> members);
  void refresh(size_t node);
  void remove(size_t node);
  void find(size_t node, int64_t first, int64_t end, Choice& choice) const;

  std::span<const Lifetime> buffers_;
  int64_t steps_;
  std::vector<Node> nodes_;
};

}  // namespace plait::graph
