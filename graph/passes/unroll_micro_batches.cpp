#include <map>

#include "graph/passes/passes.h"
#include "graph/passes/uses.h"

namespace plait::graph {
namespace {

/// Numbers the random draws in the order of the micro-batches, each of which has its own.
class Draws {
 public:
  explicit Draws(Tape& tape) : tape_(tape), traced_(std::exchange(tape.draws, {})) {}

  void renumber(Entry& entry) {
    for (Scalar& scalar : entry.step.scalars) {
      if (!plan::is_drawn(scalar.slot())) continue;
      const int traced = scalar.slot() / 3;
      const auto [draw, is_new] =
          numbers_.try_emplace({traced, entry.micro_batch}, tape_.draws.size());
      if (is_new) tape_.draws.push_back(traced_[traced]);
      scalar = scalar.in_slot(3 * draw->second + scalar.slot() % 3);
    }
  }

 private:
  Tape& tape_;
  std::vector<Draw> traced_;
  std::map<std::pair<int, int>, int32_t> numbers_;
};

/// Gives a copy of the body's entries the buffers and checkpoints of one later micro-batch.
void repeat(Tape& tape, std::span<Entry> entries, std::map<int, int> renamed,
            const std::vector<bool>& is_shared) {
  std::map<int, int> checkpoints;
  for (Entry& entry : entries) {
    entry.for_each_operand([&](plan::Operand& used, bool) {
      if (!renamed.contains(used.buffer) && !is_shared[used.buffer]) {
        renamed[used.buffer] =
            tape.add_buffer_like(used.buffer, micro_batch_suffix(entry.micro_batch));
      }
      if (renamed.contains(used.buffer)) used.buffer = renamed[used.buffer];
    });
    if (entry.checkpoint < 0) continue;
    const auto [known, is_new] = checkpoints.try_emplace(entry.checkpoint, tape.checkpoints.size());
    if (is_new) tape.checkpoints.push_back({tape.checkpoints[entry.checkpoint].module});
    entry.checkpoint = known->second;
  }
}

}  // namespace

void unroll_micro_batches(Tape& tape) {
  if (tape.bodies.empty()) return;
  // What the prologue makes serves all micro-batches, as variables and accumulators do.
  const Uses uses(tape);
  std::vector<bool> is_shared(tape.buffers.size());
  for (int buffer = 0; buffer < std::ssize(is_shared); ++buffer) {
    const auto is_early = [&](Uses::Use use) {
      return tape.entries[use.entry].phase == Phase::kPrologue;
    };
    is_shared[buffer] = tape.buffers[buffer].role != plan::Role::kChunk ||
                        std::ranges::any_of(uses.of(buffer), is_early);
  }

  std::vector<Entry> entries;
  const auto append_entries_of = [&](int body) {
    std::ranges::copy_if(tape.entries, std::back_inserter(entries), [&](const Entry& entry) {
      return entry.body == body && entry.phase != Phase::kPrologue;
    });
  };
  std::ranges::copy_if(tape.entries, std::back_inserter(entries),
                       [](const Entry& entry) { return entry.phase == Phase::kPrologue; });
  int micro_batch = 0;
  for (int body = 0; body < std::ssize(tape.bodies); ++body) {
    for (size_t index = 0; index < tape.bodies[body].size(); ++index, ++micro_batch) {
      const size_t start = entries.size();
      append_entries_of(body);
      const std::span added = std::span(entries).subspan(start);
      for (Entry& entry : added) entry.micro_batch = micro_batch;
      if (index > 0) repeat(tape, added, tape.bodies[body][index], is_shared);
    }
  }
  append_entries_of(kNoBody);
  Draws draws(tape);
  for (Entry& entry : entries) draws.renumber(entry);
  tape.entries = std::move(entries);
}

}  // namespace plait::graph
