#pragma once

// What a trace records, and what the passes rewrite. Every rank has the steps of all global
// tensors, also those that it takes no part in, so a pass makes the same choices on all of them.

#include "plan/fragment.h"
#include "worker/tensor/generator.h"
#include "worker/tensor/tensor.h"

namespace plait::graph {

using plan::Phase;

inline constexpr int kNoRound = -1;

struct Entry {
  plan::Step step;
  bool runs_here = true;
  /// Null for local tensors. For a transfer, that of its source.
  Placement placement;
  bool leaves_placement = false;
  Phase phase = Phase::kForward;
  /// In an update, the number of that update.
  int micro_batch = 0;
  /// For an addition to a total of all micro-batches, how many such totals come before that one.
  int round = kNoRound;
  /// An index into the tape's checkpoints, or -1.
  int checkpoint = -1;
  /// Zero unless all ranks must have this very step.
  Digest digest = 0;
  /// In a dry run, the operands that are blocks of a larger region; see DryRun::BlockOperand.
  std::vector<std::pair<int, std::shared_ptr<const ViewChain>>> blocks;

  template <class Visit>
  void for_each_operand(Visit visit) {
    for (auto* operands : {&step.reads, &step.writes}) {
      for (plan::Operand& operand : *operands) {
        if (operand.buffer != plan::kNoBuffer) visit(operand, operands == &step.writes);
      }
    }
  }
};

struct Draw {
  Generator generator;
  bool is_global;
};

struct Tape {
  std::vector<plan::Buffer> buffers;
  std::vector<Entry> entries;
  std::vector<int> inputs, outputs;
  std::vector<plan::Checkpoint> checkpoints;
  std::vector<Draw> draws;

  int add_buffer_like(int buffer) {
    buffers.push_back(plan::Buffer(buffers[buffer]));
    return static_cast<int>(buffers.size()) - 1;
  }
};

}  // namespace plait::graph
