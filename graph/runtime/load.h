#pragma once

// Makes a stored plan ready to run:
//
//   Executor executor(worker, load(worker, plan::from_bytes(bytes), {.values = weights}));

#include <map>

#include "graph/runtime/bound_plan.h"

namespace plait::graph {

using TensorsByName = std::map<std::string, Tensor, std::less<>>;

/// Where a plan's variables come from. Names that the plan lacks are ignored.
struct Sources {
  /// Used where they lie. Each has its variable's meta and strides.
  TensorsByName held;
  /// This rank's regions, as local tensors. One is copied into its variable's held tensor; with
  /// none, the plan keeps its memory if it only reads it, and a copy otherwise.
  TensorsByName values;
  /// Those that the plan numbers from 1. One that is missing is seeded from the system's entropy.
  std::vector<Generator> generators;
  /// Anything else that all the ranks of the plan must have in common.
  std::string stamp;
};

/// All the ranks of the plan load together. If it does not fit the job or the sources on one of
/// them, or if their plans are not of one compile, all throw a ValueError and nothing is changed.
BoundPlan load(Worker& worker, plan::Plan plan, const Sources& sources);

/// The part of `load` that each rank does alone: a ValueError for a job of another size.
void check_world_size(const Worker& worker, const plan::Plan& plan);

/// In place of `load`, on a rank that has no plan to give it: the others throw, with `reason`.
void refuse_load(Worker& worker, const Placement& group, std::string_view reason);

}  // namespace plait::graph
