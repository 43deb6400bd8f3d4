// The part of Capture that tells the micro-batches' work from that which runs once a call.
//
// `build` is traced once for each size of micro-batch. What it does before its first use of a
// gradient is the body, which each micro-batch repeats. What it does afterwards runs once, unless
// it only reads values of the micro-batch, as a metric does.

#include "core/error.h"
#include "graph/trace/capture.h"
#include "worker/tensor/views.h"
#include "worker/worker.h"

namespace plait::graph {
namespace {

/// What the entries so far have done with a buffer.
struct Use {
  bool differs_by_micro_batch = false;
  /// It follows from totals, and from nothing else of the batch.
  bool is_total = false;
  bool is_written_by_body = false, counts_totals = false;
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
    bool reads_total = false, reads_counter = false;
    const int target = entry.step.writes[0].buffer;
    const bool writes_state = tape.buffers[target].role == plan::Role::kVariable;
    const bool copies_total = std::ranges::any_of(entry.step.reads, [&](const plan::Operand& x) {
      return tape.totals.contains(x.buffer) && !tape.totals.contains(target);
    });
    entry.for_each_operand([&](const plan::Operand& used, bool is_written) {
      const Use& use = uses[used.buffer];
      follows_gradients |= use.is_written_once || (is_written && use.is_read_once);
      reads_total |= use.is_total;
      reads_counter |= use.counts_totals;
      if (tape.buffers[used.buffer].role == plan::Role::kChunk) {
        differs |= use.differs_by_micro_batch && !use.is_total && !copies_total;
      } else {
        uses_state |= is_written || use.is_written_by_body;
      }
    });
    // State that counts a total, such as the tokens seen, must not count it for each micro-batch.
    if (is_in_body(entry) && writes_state && reads_total && !differs) {
      entry.phase = Phase::kEpilogue;
      uses[target].counts_totals = true;
    } else if (is_in_body(entry) && reads_counter) {
      fail(
          "with micro-batches, {} at {} uses state to which a sum of the whole batch was added; "
          "add that after the backward pass",
          entry.step.op, entry.step.site);
    }
    if (!is_in_body(entry) && differs && (follows_gradients || entry.phase == Phase::kUpdate)) {
      fail(
          "with micro-batches, {} at {} combines a value of one micro-batch with the finished "
          "gradients or the updated weights; return both from build, and combine them outside",
          entry.step.op, entry.step.site);
    }
    const bool was_in_body = is_in_body(entry);
    const bool can_be_in_body = differs || copies_total || !(follows_gradients || uses_state);
    if (entry.phase == Phase::kEpilogue && can_be_in_body) {
      entry.phase = Phase::kCollect;
    }
    entry.for_each_operand([&](const plan::Operand& used, bool is_written) {
      Use& use = uses[used.buffer];
      if (!is_in_body(entry)) {
        (is_written ? use.is_written_once : use.is_read_once) = true;
      } else if (is_written) {
        use.is_written_by_body = true;
        use.is_total = (copies_total || reads_total) && !differs;
        use.differs_by_micro_batch |= differs || (was_in_body && uses_state);
      }
    });
  }
}

}  // namespace

void Capture::begin_body() {
  body_start_ = std::ssize(tape_.entries);
  set_phase(Phase::kForward, 0);
  gathered_.show_wholes();
}

void Capture::end_forward() {
  set_phase(Phase::kEpilogue, 0);
  gathered_.show_shards();
}

std::vector<std::vector<Tensor>> Capture::end_body(std::span<const std::vector<Tensor>> inputs,
                                                   std::span<const Tensor> results, bool is_last) {
  // A result may be a variable that nothing has used yet.
  for (const Tensor& result : results) buffer_of(result);
  std::vector<Use> uses(tape_.buffers.size());
  for (const Tensor& input : inputs[0]) uses[buffer_of(input)].differs_by_micro_batch = true;
  for (int buffer : gradient_buffers_) uses[buffer].is_written_once = true;
  const std::span traced = std::span(tape_.entries).subspan(body_start_);
  extend_body(tape_, traced, uses);
  for (Entry& entry : traced) {
    if (is_in_body(entry)) entry.body = static_cast<int>(tape_.bodies.size());
  }
  if (!is_last) {
    const auto runs_once = [](const Entry& entry) { return entry.phase >= Phase::kEpilogue; };
    const auto first = tape_.entries.begin() + body_start_;
    tape_.entries.erase(std::remove_if(first, tape_.entries.end(), runs_once), tape_.entries.end());
    drop_gradients();
  }

  std::vector<std::vector<Tensor>> pieces(results.size());
  tape_.bodies.emplace_back();
  for (const std::vector<Tensor>& own_inputs : inputs) {
    std::map<int, int>& renamed = tape_.bodies.back().emplace_back();
    for (size_t i = 0; i < own_inputs.size(); ++i) {
      tape_.pieces.insert(renamed[buffer_of(inputs[0][i])] = buffer_of(own_inputs[i]));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      const int buffer = buffer_of(results[i]);
      if (uses[buffer].is_written_once) continue;
      const Tensor& same = pieces[i].emplace_back(results[i].alias());
      const bool is_its_own =
          uses[buffer].is_written_by_body && tape_.buffers[buffer].role == plan::Role::kChunk;
      if (&own_inputs == inputs.data() || !(is_its_own || renamed.contains(buffer))) continue;
      if (!renamed.contains(buffer)) {
        renamed[buffer] = tape_.add_buffer_like(buffer, micro_batch_suffix(micro_batches_));
      }
      same->storage = storage_for(renamed[buffer]);
      same->view.data = same->storage->buffer.data() + operand(results[i]).offset;
    }
    ++micro_batches_;
  }
  return pieces;
}

}  // namespace plait::graph
