#pragma once

#include "graph/passes.h"
#include "worker/worker.h"

namespace plait::graph {

/// This rank's validated fragment. All the ranks of the graph's placements compile together, and
/// all throw if they traced different graphs or if one of them lacks the memory.
plan::Fragment compile(Worker& worker, Tape& tape, const Passes& passes);

}  // namespace plait::graph
