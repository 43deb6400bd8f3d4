// A total is a sum over all micro-batches that each of them needs, such as a count of labels. What
// makes its addends is computed a second time in the prologue, on buffers of its own: keeping that
// for the micro-batches would take memory for all of them at once.

#include <map>

#include "core/error.h"
#include "graph/passes/passes.h"
#include "graph/passes/uses.h"

namespace plait::graph {
namespace {

bool adds_to_total(const Tape& tape, const Entry& entry) {
  return entry.phase != Phase::kPrologue && tape.totals.contains(entry.step.writes[0].buffer);
}

/// Marks the additions to `total`, and the entries that make their addends.
std::vector<bool> needed_for(const Tape& tape, const Uses& uses, int total) {
  std::vector<bool> is_needed(tape.entries.size());
  for (const Uses::Use use : uses.of(total)) {
    is_needed[use.entry] = adds_to_total(tape, tape.entries[use.entry]);
  }
  for (int index = static_cast<int>(is_needed.size()) - 1; index >= 0; --index) {
    if (!is_needed[index]) continue;
    tape.entries[index].for_each_operand([&](const plan::Operand& used, bool) {
      const plan::Role role = tape.buffers[used.buffer].role;
      for (const auto [writer, writes] : uses.of(used.buffer)) {
        if (!writes || writer >= index || role == plan::Role::kAccumulator) continue;
        const Entry& earlier = tape.entries[writer];
        if (role != plan::Role::kChunk && earlier.phase != Phase::kPrologue) {
          fail(
              "with micro-batches, a divisor of the loss is found for all of them first, so it "
              "cannot depend on the state that {} at {} changes",
              earlier.step.op, earlier.step.site);
        }
        is_needed[writer] = earlier.phase != Phase::kPrologue || tape.pieces.contains(used.buffer);
      }
    });
  }
  return is_needed;
}

}  // namespace

void find_totals_first(Tape& tape) {
  if (tape.totals.empty()) return;
  const Uses uses(tape);
  std::vector<Entry> early;
  // In the order of their making, since one may need an earlier one.
  for (int total : tape.totals) {
    const std::vector<bool> is_needed = needed_for(tape, uses, total);
    std::map<int, int> twins;
    for (size_t index = 0; index < is_needed.size(); ++index) {
      if (!is_needed[index]) continue;
      Entry& entry = early.emplace_back(tape.entries[index]);
      entry.for_each_operand([&](plan::Operand& used, bool is_written) {
        const bool is_own = is_written && tape.buffers[used.buffer].role == plan::Role::kChunk;
        if (is_own && !twins.contains(used.buffer)) {
          twins[used.buffer] = tape.add_buffer_like(used.buffer, "-first");
        }
        if (twins.contains(used.buffer)) used.buffer = twins[used.buffer];
      });
      entry.phase = Phase::kPrologue;
      entry.micro_batch = 0;
      entry.checkpoint = -1;
    }
  }
  std::erase_if(tape.entries, [&](const Entry& entry) { return adds_to_total(tape, entry); });
  const auto end_of_prologue = std::ranges::find_if(
      tape.entries, [](const Entry& entry) { return entry.phase != Phase::kPrologue; });
  tape.entries.insert(end_of_prologue, early.begin(), early.end());
}

}  // namespace plait::graph
