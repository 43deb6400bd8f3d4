#pragma once

#include "graph/passes/passes.h"
#include "worker/worker.h"

namespace plait::graph {

/// This rank's validated fragment. All the ranks of the graph's placements compile together, and
/// all throw if they traced different graphs or if one of them lacks the memory.
plan::Fragment compile(Worker& worker, Tape& tape, const Passes& passes);

/// The ranks that hold any of these; no placement if `rank` is not among them.
Placement ranks_of(std::span<const plan::Buffer> buffers, int rank);

/// All the ranks of `group` throw unless their messages match and each has the memory.
void check_together(Worker& worker, const plan::Fragment& fragment, const Placement& group);

}  // namespace plait::graph
