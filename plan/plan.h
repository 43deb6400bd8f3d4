#pragma once

// All that a rank needs to run a compiled graph, but for the values of its variables.

#include <optional>

#include "plan/fragment.h"
#include "plan/scalars.h"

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

/// The steps of the update phase that have one number.
struct Update {
  /// Those whose counts it advances.
  std::vector<int> optimizers;
  /// Among the plan's `norms`. The update is skipped unless that one is finite.
  std::optional<int> norm;
};

struct Plan {
  std::string name;
  /// Random, and common to the ranks that compiled together.
  uint64_t id = 0;
  int world_size = 1, machines = 1;
  Fragment fragment;
  std::vector<Variable> variables;
  std::vector<Draw> draws;
  /// How many run-time numbers its steps read. An older file has no expressions for them, until
  /// Python has made those from `host`.
  int numbers = 0;
  Scalars scalars;
  std::vector<Update> updates;
  /// How many of the outputs, at their end, are the norms of gradients and not results.
  int norms = 0;
  /// What only Python reads, such as how arguments nest.
  std::string host;
};

}  // namespace plait::plan
