#include <map>
#include <set>

#include "graph/passes/passes.h"
#include "graph/passes/uses.h"

namespace plait::graph {
namespace {

constexpr int kNone = -1;

/// What the whole tape does with a buffer.
struct Usage {
  /// The checkpoint that first writes it.
  int made_in = kNone;
  /// Whether it must stay: the forward pass uses it beyond that checkpoint, or it is written there.
  bool escapes = false;
  /// Before the update, which comes after all recomputation.
  int last_write = kNone;
  bool is_read_backward = false;
};

std::vector<Usage> find_usage(const Tape& tape) {
  const Uses uses(tape);
  std::vector<Usage> usage(tape.buffers.size());
  for (int buffer = 0; buffer < std::ssize(usage); ++buffer) {
    Usage& use = usage[buffer];
    use.escapes = tape.buffers[buffer].role != plan::Role::kChunk;
    for (const auto [index, writes] : uses.of(buffer)) {
      const Entry& entry = tape.entries[index];
      if (writes && use.last_write == kNone) use.made_in = entry.checkpoint;
      if (writes && entry.phase != Phase::kUpdate) use.last_write = index;
      if (entry.phase == Phase::kBackward && !writes) {
        use.is_read_backward = true;
      } else if (entry.checkpoint != use.made_in) {
        use.escapes = true;
      }
    }
  }
  return usage;
}

class Recomputation {
 public:
  /// `steps` are the indices of the checkpoint's entries.
  Recomputation(Tape& tape, std::vector<Usage>& usage, int checkpoint, std::vector<int> steps)
      : tape_(tape), usage_(usage), checkpoint_(checkpoint), steps_(std::move(steps)) {
    while (keep_what_cannot_be_repeated()) continue;
  }

  bool drops(int buffer) const {
    return buffer < std::ssize(usage_) && usage_[buffer].made_in == checkpoint_ &&
           !usage_[buffer].escapes;
  }

  /// Appends the steps that bring back what the backward pass reads, and renames those buffers.
  void emit(std::vector<Entry>& entries, std::vector<int>& renamed) {
    std::set<int> wanted, kept;
    std::vector<int> chosen;
    for (auto index = steps_.rbegin(); index != steps_.rend(); ++index) {
      const plan::Step& step = tape_.entries[*index].step;
      const auto is_wanted = [&](const plan::Operand& written) {
        return drops(written.buffer) &&
               (usage_[written.buffer].is_read_backward || wanted.contains(written.buffer));
      };
      if (std::ranges::none_of(step.writes, is_wanted)) continue;
      chosen.push_back(*index);
      for (const plan::Operand& read : step.reads) {
        if (read.buffer != plan::kNoBuffer)
          (drops(read.buffer) ? wanted : kept).insert(read.buffer);
      }
    }
    std::map<int, int> twins;
    for (auto index = chosen.rbegin(); index != chosen.rend(); ++index) {
      Entry entry = tape_.entries[*index];
      entry.phase = Phase::kBackward;
      entry.for_each_operand([&](plan::Operand& operand, bool is_written) {
        if (!drops(operand.buffer) && !is_written) return;
        const auto [twin, is_new] = twins.try_emplace(operand.buffer, 0);
        if (is_new) {
          twin->second = tape_.add_buffer_like(operand.buffer, "-again");
          tape_.buffers.back().role = plan::Role::kChunk;
        }
        if (drops(operand.buffer)) renamed[operand.buffer] = twin->second;
        operand.buffer = twin->second;
      });
      entries.push_back(std::move(entry));
    }
    std::ranges::copy_if(
        kept, std::back_inserter(tape_.checkpoints[checkpoint_].kept),
        [&](int buffer) { return tape_.buffers[buffer].role != plan::Role::kVariable; });
  }

 private:
  /// A step cannot be repeated if what it reads has changed since, or if it involves ranks of
  /// another stage. Says whether that made it keep any more.
  bool keep_what_cannot_be_repeated() {
    bool has_changed = false;
    for (int index : steps_) {
      const Entry& entry = tape_.entries[index];
      const auto has_changed_since = [&](const plan::Operand& read) {
        return read.buffer != plan::kNoBuffer && !drops(read.buffer) &&
               usage_[read.buffer].last_write >= index;
      };
      if (!entry.leaves_placement && std::ranges::none_of(entry.step.reads, has_changed_since)) {
        continue;
      }
      for (const plan::Operand& written : entry.step.writes) {
        has_changed |= drops(written.buffer);
        usage_[written.buffer].escapes = true;
      }
    }
    return has_changed;
  }

  Tape& tape_;
  std::vector<Usage>& usage_;
  int checkpoint_;
  std::vector<int> steps_;
};

}  // namespace

void recompute(Tape& tape) {
  if (tape.checkpoints.empty()) return;
  std::vector<Usage> usage = find_usage(tape);
  std::vector<std::vector<int>> steps(tape.checkpoints.size());
  for (int index = 0; index < std::ssize(tape.entries); ++index) {
    if (const int in = tape.entries[index].checkpoint; in != kNone) steps[in].push_back(index);
  }
  std::vector<Recomputation> recomputations;
  recomputations.reserve(steps.size());
  for (int in = 0; in < std::ssize(steps); ++in) {
    recomputations.emplace_back(tape, usage, in, std::move(steps[in]));
  }

  std::vector<int> renamed(usage.size(), kNone);
  std::vector<Entry> entries;
  entries.reserve(2 * tape.entries.size());
  for (Entry& recorded : tape.entries) {
    // A checkpoint's steps stay behind too, to be repeated from there.
    Entry entry = recorded.checkpoint == kNone ? std::move(recorded) : Entry(recorded);
    for (plan::Operand& read : entry.step.reads) {
      if (entry.phase != Phase::kBackward || read.buffer == plan::kNoBuffer) continue;
      const int in = usage[read.buffer].made_in;
      if (in == kNone || !recomputations[in].drops(read.buffer)) continue;
      if (renamed[read.buffer] == kNone) recomputations[in].emit(entries, renamed);
      read.buffer = renamed[read.buffer];
    }
    entries.push_back(std::move(entry));
  }
  tape.entries = std::move(entries);
}

}  // namespace plait::graph
