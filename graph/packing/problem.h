#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "graph/packing/packing.h"

namespace plait::graph {

/// What a search needs of a list of buffers: those that take room, on the shortest time axis that
/// keeps the same pairs live together.
struct PackingProblem {
  /// Throws a ValueError for a list that makes no sense.
  explicit PackingProblem(std::span<const Lifetime> given);

  int64_t steps() const { return static_cast<int64_t>(load.size()); }

  std::vector<Lifetime> buffers;  ///< In order of `first`.
  std::vector<size_t> origins;    ///< Where each was in the given list.
  std::vector<int64_t> load;      ///< The bytes live at each step.
  int64_t bound = 0;              ///< The largest load.
};

struct Packing {
  std::vector<int64_t> offsets;
  int64_t peak = 0;
};

/// Numbers from 0 to below 1. Unlike the standard distributions, they are the same everywhere.
class Random {
 public:
  double operator()() { return static_cast<double>(engine_()) * 0x1p-32; }

 private:
  std::mt19937 engine_;
};

}  // namespace plait::graph
