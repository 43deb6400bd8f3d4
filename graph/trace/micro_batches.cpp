// The part of Capture that unrolls the micro-batches.
//
// `build` is traced once for each size of micro-batch. What it does before its first use of a
// gradient is the body, which each micro-batch repeats. What it does afterwards runs once, unless
// it only reads values of the micro-batch, as a metric does.

#include <map>
#include <set>

#include "core/error.h"
#include "graph/trace/capture.h"
#include "worker/tensor/views.h"
#include "worker/worker.h"

namespace plait::graph {
namespace {

/// What the entries so far have done with a buffer.
struct Use {
  bool differs_by_micro_batch = false;
  bool is_written_by_body = false;
  bool is_written_once = false, is_read_once = false;
};

bool draws(const Entry& entry) {
  return std::ranges::any_of(entry.step.scalars,
                             [](Scalar scalar) { return plan::is_drawn(scalar.slot()); });
}

bool is_in_body(const Entry& entry) {
  return entry.phase > Phase::kPrologue && entry.phase < Phase::kEpilogue;
}

/// Moves into the body the entries of the epilogue that need not wait for the gradients.
void extend_body(const Tape& tape, std::span<Entry> entries, std::vector<Use>& uses) {
  for (Entry& entry : entries) {
    if (!is_in_body(entry)) continue;
    for (const plan::Operand& written : entry.step.writes) {
      uses[written.buffer].is_written_by_body = true;
    }
  }
  for (Entry& entry : entries) {
    if (entry.phase == Phase::kPrologue) continue;
    bool differs = false, follows_gradients = false, uses_state = draws(entry);
    entry.for_each_operand([&](const plan::Operand& used, bool is_written) {
      const Use& use = uses[used.buffer];
      follows_gradients |= use.is_written_once || (is_written && use.is_read_once);
      if (tape.buffers[used.buffer].role == plan::Role::kChunk) {
        differs |= use.differs_by_micro_batch;
      } else {
        uses_state |= is_written || use.is_written_by_body;
      }
    });
    if (!is_in_body(entry) && differs && (follows_gradients || entry.phase == Phase::kUpdate)) {
      fail(
          "with micro-batches, {} at {} combines a value of one micro-batch with the finished "
          "gradients or the updated weights; return both from build, and combine them outside",
          entry.step.op, entry.step.site);
    }
    const bool was_in_body = is_in_body(entry);
    if (entry.phase == Phase::kEpilogue && (differs || !(follows_gradients || uses_state))) {
      entry.phase = Phase::kCollect;
    }
    entry.for_each_operand([&](const plan::Operand& used, bool is_written) {
      Use& use = uses[used.buffer];
      if (!is_in_body(entry)) {
        (is_written ? use.is_written_once : use.is_read_once) = true;
      } else if (is_written) {
        use.is_written_by_body = true;
        use.differs_by_micro_batch |= differs || (was_in_body && uses_state);
      }
    });
  }
}

/// Gives each addition to a total its round. A total may need one of an earlier round.
void assign_rounds(std::span<Entry> body, size_t buffers, const BatchAdjuster& adjuster) {
  std::vector<int> totals_behind(buffers);
  for (Entry& entry : body) {
    const bool adds = adjuster.is_total(entry.step.writes[0].buffer);
    int count = 0;
    entry.for_each_operand([&](const plan::Operand& used, bool) {
      const bool takes_total = !adds && adjuster.is_total(used.buffer);
      count = std::max(count, totals_behind[used.buffer] + static_cast<int>(takes_total));
    });
    for (const plan::Operand& written : entry.step.writes) totals_behind[written.buffer] = count;
    if (adds) entry.round = count;
  }
}

/// The additions of one round, in order, with the entries that make their addends.
std::vector<Entry> entries_for_totals(Tape& tape, int round, const std::set<int>& pieces) {
  std::vector<Entry> found;
  std::vector<bool> is_needed(tape.buffers.size());
  for (auto entry = tape.entries.rbegin(); entry != tape.entries.rend(); ++entry) {
    const auto makes_addend = [&](const plan::Operand& written) {
      const plan::Role role = tape.buffers[written.buffer].role;
      if (!is_needed[written.buffer] || role == plan::Role::kAccumulator) return false;
      if (entry->phase == Phase::kPrologue) return pieces.contains(written.buffer);
      if (role == plan::Role::kChunk) return true;
      fail(
          "with micro-batches, a divisor of the loss is found for all of them first, so it cannot "
          "depend on the state that {} at {} changes",
          entry->step.op, entry->step.site);
    };
    if (entry->round != round && std::ranges::none_of(entry->step.writes, makes_addend)) continue;
    entry->for_each_operand(
        [&](const plan::Operand& used, bool) { is_needed[used.buffer] = true; });
    found.push_back(*entry);
  }
  std::ranges::reverse(found);
  return found;
}

/// Finds the totals in the prologue. What they need is computed there a second time, on buffers of
/// its own: keeping it for the micro-batches would take memory for all of them at once.
void find_totals_first(Tape& tape, const std::set<int>& pieces) {
  std::vector<Entry> early;
  for (int round = 0;; ++round) {
    std::vector<Entry> entries = entries_for_totals(tape, round, pieces);
    if (entries.empty()) break;
    std::map<int, int> twins;
    for (Entry& entry : entries) {
      entry.for_each_operand([&](plan::Operand& used, bool is_written) {
        if (is_written && !twins.contains(used.buffer) &&
            tape.buffers[used.buffer].role == plan::Role::kChunk) {
          twins[used.buffer] = tape.add_buffer_like(used.buffer);
          tape.buffers.back().name += "-first";
        }
        if (twins.contains(used.buffer)) used.buffer = twins[used.buffer];
      });
      entry.phase = Phase::kPrologue;
      entry.micro_batch = 0;
      entry.checkpoint = -1;
      early.push_back(std::move(entry));
    }
  }
  std::erase_if(tape.entries, [](const Entry& entry) { return entry.round != kNoRound; });
  std::ranges::move(early, std::back_inserter(tape.entries));
}

}  // namespace

void Capture::begin_body(int micro_batch) {
  body_start_ = std::ssize(tape_.entries);
  first_micro_batch_ = micro_batch;
}

std::vector<std::vector<Tensor>> Capture::end_body(std::span<const std::vector<Tensor>> inputs,
                                                   std::span<const Tensor> results, bool is_last) {
  // A result may be a variable that nothing has used yet.
  for (const Tensor& result : results) buffer_of(result);
  std::vector<Use> uses(tape_.buffers.size());
  for (const Tensor& input : inputs[0]) uses[buffer_of(input)].differs_by_micro_batch = true;
  for (int buffer : gradient_buffers_) uses[buffer].is_written_once = true;
  extend_body(tape_, std::span(tape_.entries).subspan(body_start_), uses);

  std::vector<Entry> traced(std::make_move_iterator(tape_.entries.begin() + body_start_),
                            std::make_move_iterator(tape_.entries.end()));
  tape_.entries.resize(body_start_);
  std::vector<Entry> body, once;
  for (Entry& entry : traced) {
    const bool is_early = entry.phase == Phase::kPrologue;
    (is_early ? tape_.entries : is_in_body(entry) ? body : once).push_back(std::move(entry));
  }
  assign_rounds(body, tape_.buffers.size(), adjuster_);

  std::vector<std::vector<Tensor>> pieces(results.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    std::vector<int> renamed(uses.size(), plan::kNoBuffer);
    for (size_t i = 0; i < inputs[0].size(); ++i) {
      renamed[buffer_of(inputs[0][i])] = buffer_of(inputs[index][i]);
      piece_buffers_.insert(buffer_of(inputs[index][i]));
    }
    const int micro_batch = first_micro_batch_ + static_cast<int>(index);
    if (index == 0) {
      for (Entry& entry : body) entry.micro_batch = micro_batch;
      tape_.entries.insert(tape_.entries.end(), body.begin(), body.end());
    } else {
      repeat_body(body, micro_batch, renamed);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const int buffer = buffer_of(results[i]);
      if (uses[buffer].is_written_once) continue;
      const int64_t offset = operand(results[i]).offset;
      const Tensor& same = pieces[i].emplace_back(results[i].alias());
      if (renamed[buffer] == plan::kNoBuffer || renamed[buffer] == buffer) continue;
      same->storage = storage_for(renamed[buffer]);
      same->view.data = same->storage->buffer.data() + offset;
    }
  }
  if (is_last) {
    std::ranges::move(once, std::back_inserter(tape_.entries));
    find_totals_first(tape_, piece_buffers_);
  } else {
    drop_gradients();
  }
  return pieces;
}

void Capture::repeat_body(std::span<const Entry> body, int micro_batch, std::vector<int>& renamed) {
  // What the prologue made is shared by all micro-batches, as variables and accumulators are.
  for (Entry& entry : tape_.entries) {
    if (entry.phase != Phase::kPrologue) continue;
    entry.for_each_operand([&](const plan::Operand& used, bool) {
      if (renamed[used.buffer] == plan::kNoBuffer) renamed[used.buffer] = used.buffer;
    });
  }
  const auto rename = [&](int buffer) {
    if (renamed[buffer] != plan::kNoBuffer) return renamed[buffer];
    if (tape_.buffers[buffer].role != plan::Role::kChunk) return buffer;
    renamed[buffer] = tape_.add_buffer_like(buffer);
    tape_.buffers.back().name += "/" + std::to_string(micro_batch);
    return renamed[buffer];
  };

  std::map<int32_t, int32_t> draws;
  std::map<int, int> checkpoints;
  for (Entry entry : body) {
    entry.micro_batch = micro_batch;
    entry.for_each_operand([&](plan::Operand& used, bool) { used.buffer = rename(used.buffer); });
    for (Scalar& scalar : entry.step.scalars) {
      if (!plan::is_drawn(scalar.slot())) continue;
      const auto [draw, is_new] = draws.try_emplace(scalar.slot() / 3, tape_.draws.size());
      if (is_new) tape_.draws.push_back(Draw(tape_.draws[draw->first]));
      scalar = scalar.in_slot(3 * draw->second + scalar.slot() % 3);
    }
    if (entry.checkpoint >= 0) {
      const auto [known, is_new] =
          checkpoints.try_emplace(entry.checkpoint, tape_.checkpoints.size());
      if (is_new) tape_.checkpoints.push_back({tape_.checkpoints[entry.checkpoint].module});
      entry.checkpoint = known->second;
    }
    tape_.entries.push_back(std::move(entry));
  }
}

}  // namespace plait::graph
