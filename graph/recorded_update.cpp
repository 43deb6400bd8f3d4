// The part of Capture that takes an optimizer's update over from an earlier trace. No input's shape
// matters to it, and tracing it is a third of a training step's compile.

#include "graph/capture.h"
#include "worker/views.h"

namespace plait::graph {
namespace {

bool lies_alike(const plan::Operand& a, const plan::Operand& b) {
  return a.meta() == b.meta() && a.offset == b.offset && same_elements(a.view(), b.view());
}

}  // namespace

struct RecordedUpdate {
  std::vector<Entry> entries;
  /// In the numbers of the entries.
  std::vector<plan::Operand> gradients;
  /// By those numbers. One that it does not use has no meta.
  std::vector<plan::Buffer> buffers;
  std::vector<Variable> variables;
  std::vector<Assumption> assumptions;

  bool uses(int buffer) const { return buffer < std::ssize(buffers) && buffers[buffer].meta; }
  /// False if it was known.
  bool note(const Tape& tape, int buffer) {
    if (uses(buffer)) return false;
    buffers.resize(tape.buffers.size());
    buffers[buffer] = tape.buffers[buffer];
    return true;
  }
};

bool is_current(const RecordedUpdate& update) {
  return std::ranges::all_of(update.assumptions, &Assumption::holds);
}

std::shared_ptr<RecordedUpdate> Capture::begin_update(std::span<const Tensor> gradients) {
  auto update = std::make_shared<RecordedUpdate>();
  for (const Tensor& gradient : gradients) {
    refresh(gradient);
    update->note(tape_, update->gradients.emplace_back(operand(gradient)).buffer);
  }
  return update;
}

bool Capture::end_update(RecordedUpdate& update) {
  bool stands_alone = true;
  for (Entry& entry : tape_.entries) {
    if (entry.phase != Phase::kUpdate) continue;
    entry.for_each_operand([&](const plan::Operand& used, bool is_written) {
      const plan::Buffer& buffer = tape_.buffers[used.buffer];
      const bool is_new = update.note(tape_, used.buffer);
      stands_alone &= !is_new || buffer.role == plan::Role::kVariable ||
                      (is_written && buffer.role == plan::Role::kChunk);
    });
    for (Scalar scalar : entry.step.scalars) stands_alone &= !plan::is_drawn(scalar.slot());
    update.entries.push_back(entry);
  }
  for (const Variable& variable : variables_) {
    if (update.uses(variable.buffer)) update.variables.push_back(variable);
  }
  for (const Assumption& assumed : assumptions_) {
    const auto known = buffers_.find(assumed.storage);
    if (known != buffers_.end() && update.uses(known->second)) {
      update.assumptions.push_back(assumed);
    }
  }
  return stands_alone;
}

bool Capture::repeat_update(const RecordedUpdate& update, std::span<const Tensor> gradients) {
  if (gradients.size() != update.gradients.size() || !is_current(update)) return false;
  std::vector<int> renamed(update.buffers.size(), plan::kNoBuffer);
  std::unordered_map<int, int> before(gradients.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    refresh(gradients[i]);
    const plan::Operand now = operand(gradients[i]), &then = update.gradients[i];
    const plan::Buffer &buffer = tape_.buffers[now.buffer], &old = update.buffers.at(then.buffer);
    if (renamed[then.buffer] == plan::kNoBuffer) renamed[then.buffer] = now.buffer;
    if (!lies_alike(now, then) || buffer.role != old.role || buffer.role == plan::Role::kVariable ||
        renamed[then.buffer] != now.buffer ||
        before.try_emplace(now.buffer, then.buffer).first->second != then.buffer) {
      return false;
    }
  }
  variables_.reserve(variables_.size() + update.variables.size());
  buffers_.reserve(buffers_.size() + update.variables.size());
  tape_.entries.reserve(tape_.entries.size() + update.entries.size());
  for (const auto& [old, tensor] : update.variables) {
    const plan::Name& name = update.buffers.at(old).name;
    const int buffer = renamed[old] = buffer_of(tensor, name);
    tape_.buffers[buffer].name = name;
  }
  assumptions_.insert(assumptions_.end(), update.assumptions.begin(), update.assumptions.end());
  for (const Entry& entry : update.entries) {
    tape_.entries.emplace_back(entry).for_each_operand([&](plan::Operand& used, bool) {
      if (renamed[used.buffer] == plan::kNoBuffer) {
        renamed[used.buffer] = static_cast<int>(tape_.buffers.size());
        tape_.buffers.push_back(update.buffers.at(used.buffer));
      }
      used.buffer = renamed[used.buffer];
    });
  }
  return true;
}

}  // namespace plait::graph
