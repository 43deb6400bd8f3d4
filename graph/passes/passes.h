#pragma once

// No pass changes a result.

#include "graph/trace/tape.h"

namespace plait::graph {

struct Passes {
  bool drop_dead_steps = true;
  bool recompute = true;
  bool interleave_stages = true;
  bool work_in_place = true;
  bool reuse_memory = true;
};

/// Drops the kernels whose results reach no output and no variable.
void drop_dead_steps(Tape& tape);

/// Makes the backward pass compute again what a checkpoint computed, with the same random draws.
void recompute_checkpoints(Tape& tape);

/// Orders the micro-batches so that each pipeline stage alternates forward and backward passes.
void interleave_stages(Tape& tape);

/// The order in which each stage takes its passes.
std::vector<plan::Turn> schedule_of(const Tape& tape);

/// Lets an elementwise op or an all-reduce write over an input that dies there.
void work_in_place(plan::Fragment& fragment);

/// Gives each buffer of the chunk its offset. Without `reuse` they lie end to end.
void place_in_chunk(plan::Fragment& fragment, bool reuse);

}  // namespace plait::graph
