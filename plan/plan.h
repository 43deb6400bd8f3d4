#pragma once

// All that a rank needs to run a compiled graph, but for the values of its variables.

#include <optional>

#include "plan/fragment.h"

namespace plait::plan {

/// A tensor from before the trace. Several may lie in one buffer.
struct Variable {
  std::string name;
  /// This rank's region.
  Operand operand;
  /// State that the graph made itself, such as a momentum, is filled with this if no value is
  /// given.
  std::optional<double> start;

  const Meta& meta() const { return operand.meta(); }
};

inline constexpr int kDefaultGenerator = 0;

/// A random op's use of a generator. Those other than the default are numbered from 1.
struct Draw {
  int generator = kDefaultGenerator;
  bool is_global = false;
};

struct Plan {
  std::string name;
  /// Random, and common to the ranks that compiled together.
  uint64_t id = 0;
  int world_size = 1, machines = 1;
  Fragment fragment;
  std::vector<Variable> variables;
  std::vector<Draw> draws;
  /// How many numbers, such as learning rates, the host gives to each run.
  int numbers = 0;
  /// What only the embedding language reads: how arguments nest, and where the numbers come from.
  std::string host;
};

}  // namespace plait::plan
