// A micro-batch passes through slots: a new one starts where the work moves to another placement,
// or turns from forward to backward. Each micro-batch starts two slots after the one before, which
// makes every stage alternate between a forward and a backward pass. Transfers between stages come
// at the end of a slot, where both neighbours have something for each other.
//
// The result is one order for all ranks, so it cannot deadlock.

#include <numeric>

#include "graph/passes.h"

namespace plait::graph {

void interleave_stages(Tape& tape) {
  std::vector<int64_t> times, read_at(tape.buffers.size()), written_at(tape.buffers.size());
  times.reserve(tape.entries.size());
  const Entry* previous = nullptr;
  int64_t slot = 0;
  for (Entry& entry : tape.entries) {
    int64_t time = entry.phase >= Phase::kEpilogue ? INT64_MAX : 4 * int64_t{entry.micro_batch};
    if (entry.phase == Phase::kForward || entry.phase == Phase::kBackward) {
      if (previous != nullptr && previous->micro_batch != entry.micro_batch) {
        previous = nullptr;
        slot = 0;
      }
      // Ranks may differ in their local steps and their copies, so those do not count. Nor does
      // work on labels and masks, which may be anywhere.
      if (entry.digest != 0 && !entry.leaves_placement &&
          is_floating(entry.step.writes[0].view.dtype)) {
        slot += previous != nullptr &&
                (previous->placement != entry.placement || previous->phase != entry.phase);
        previous = &entry;
      }
      time += 2 * slot + entry.leaves_placement;
    }
    // A step never moves ahead of one that it depends on.
    entry.for_each_operand([&](const plan::Operand& operand, bool is_written) {
      time = std::max({time, written_at[operand.buffer], is_written ? read_at[operand.buffer] : 0});
    });
    entry.for_each_operand([&](const plan::Operand& operand, bool is_written) {
      int64_t& last = (is_written ? written_at : read_at)[operand.buffer];
      last = std::max(last, time);
    });
    times.push_back(time);
  }

  std::vector<size_t> order(times.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return times[index]; });
  std::vector<Entry> entries;
  entries.reserve(order.size());
  for (size_t index : order) entries.push_back(std::move(tape.entries[index]));
  tape.entries = std::move(entries);
}

}  // namespace plait::graph
