#include "graph/passes/passes.h"

namespace plait::graph {

void drop_dead_steps(Tape& tape) {
  std::vector<bool> is_needed;
  is_needed.reserve(tape.buffers.size());
  for (const plan::Buffer& buffer : tape.buffers) {
    is_needed.push_back(buffer.role != plan::Role::kChunk &&
                        buffer.role != plan::Role::kAccumulator);
  }
  auto kept = tape.entries.rbegin();
  for (auto entry = tape.entries.rbegin(); entry != tape.entries.rend(); ++entry) {
    // Another rank may need a transfer that this one does not, as inside a custom op.
    bool is_live = entry->step.kind == plan::Step::Kind::kTransfer;
    for (const plan::Operand& written : entry->step.writes) is_live |= is_needed[written.buffer];
    if (!is_live) continue;
    entry->for_each_operand(
        [&](const plan::Operand& used, bool) { is_needed[used.buffer] = true; });
    if (kept != entry) *kept = std::move(*entry);
    ++kept;
  }
  tape.entries.erase(tape.entries.begin(), kept.base());
}

}  // namespace plait::graph
