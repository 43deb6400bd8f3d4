#include "graph/check.h"

#include <bit>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "core/error.h"
#include "graph/bound_plan.h"
#include "ops/registry.h"

namespace plait::graph {
namespace {

using plan::Operand;
using plan::Role;
using Kind = plan::Step::Kind;

/// Apart, so that the checks of each operand are short enough to be inlined.
[[noreturn]] void refuse(const char* fault) { fail("{}", fault); }

inline void require(bool holds, const char* fault) {
  if (!holds) refuse(fault);
}

int64_t region_bytes(const plan::Buffer& buffer, int rank) {
  const Meta& meta = buffer.meta;
  return is_held(meta, rank) ? region(meta, rank).numel() * size_of(meta.dtype()) : 0;
}

void check_buffers(const plan::Plan& plan) {
  const plan::Fragment& fragment = plan.fragment;
  std::vector<bool> is_listed(fragment.buffers.size());
  for (const Role role : {Role::kInput, Role::kOutput}) {
    for (int index : role == Role::kInput ? fragment.inputs : fragment.outputs) {
      const plan::Buffer& buffer = fragment.buffers[index];
      require(buffer.role == role && !is_listed[index] &&
                  buffer.nbytes == region_bytes(buffer, fragment.rank),
              "an input or an output does not fit its buffer");
      is_listed[index] = true;
    }
  }
  std::pmr::monotonic_buffer_resource nodes;
  std::pmr::unordered_set<std::string_view> names(plan.variables.size(), &nodes);
  for (const plan::Variable& variable : plan.variables) {
    const Operand& place = variable.place;
    const Meta& meta = place.meta();
    const plan::Buffer& buffer = fragment.buffers[place.buffer];
    const auto [first, end] = place.form->extent;
    require(buffer.role == Role::kVariable && names.insert(variable.name).second &&
                meta.device() == buffer.meta.device() &&
                place.view().shape == region(meta, fragment.rank).size &&
                (first == end || !is_held(meta, fragment.rank) ||
                 (place.offset % size_of(meta.dtype()) == 0 && place.offset + first >= 0 &&
                  place.offset + end <= buffer.nbytes)),
            "a variable does not fit its buffer");
    is_listed[place.buffer] = true;
  }
  int64_t accumulators = 0;
  for (size_t index = 0; index < is_listed.size(); ++index) {
    const plan::Buffer& buffer = fragment.buffers[index];
    require(is_listed[index] || buffer.role == Role::kChunk || buffer.role == Role::kAccumulator,
            "a buffer has no memory");
    accumulators += buffer.role == Role::kAccumulator ? buffer.aligned_bytes() : 0;
    require(accumulators < int64_t{1} << 48, "its accumulators are more than any rank can hold");
    if (buffer.in_place_of == plan::kNoBuffer) continue;
    const Role earlier = fragment.buffers[buffer.in_place_of].role;
    require(
        buffer.role == Role::kChunk && (earlier == Role::kChunk || earlier == Role::kAccumulator),
        "a buffer takes over memory that is not the graph's own");
  }
}

/// Whether two steps differ in nothing that an op's rule sees.
bool are_alike(const plan::Step& a, const plan::Step& b) {
  const auto have_same_forms = [](const auto& some, const auto& others) {
    return std::ranges::equal(some, others, {}, &Operand::form, &Operand::form);
  };
  return a.op == b.op && (a.setup == b.setup || *a.setup == *b.setup) &&
         a.scalars.size() == b.scalars.size() && have_same_forms(a.reads, b.reads) &&
         have_same_forms(a.writes, b.writes);
}

void check_is_region(const Operand& operand, const Meta& meta, int rank) {
  Dims size = region(meta, rank).size;
  if (size.empty() && !is_held(meta, rank)) size = {0};
  require(operand.view().dtype == meta.dtype() && operand.view().shape == size,
          "an operand is not this rank's region of its tensor");
}

void check_no_repeats(const plan::Step& step) {
  for (const Operand& written : step.writes) {
    const View& view = written.view();
    for (int axis = 0; axis < view.ndim(); ++axis) {
      require(view.strides[axis] != 0 || view.shape[axis] < 2 || view.numel() == 0,
              "a result repeats its elements");
    }
  }
}

/// A kernel's step that its op's rule would make, wherever its operands lie.
struct Approved {
  Approved(const plan::Step& step, int rank) : step(step), op(ops::find(step.op)) {
    require(op.kernel != nullptr, "its op has no kernel");
    std::vector<Meta> inputs;
    inputs.reserve(step.reads.size());
    for (const Operand& read : step.reads) inputs.push_back(read.meta());
    const Decision decision = decide(op, attrs_of(*step.setup), inputs, rank);
    require(decision.runs_here, "it is another rank's");
    require(std::ssize(step.scalars) == op.scalars, "it has the wrong count of numbers");
    require(step.writes.size() == decision.outputs.size(), "it has the wrong count of results");
    for (size_t i = 0; i < inputs.size(); ++i) {
      require(!decision.boxings[i], "an operand is in a layout that the op cannot take");
      const Meta& meta = inputs[i];
      if (has(op.rule.meta_only, i)) {
        const View dense = View::dense(nullptr, meta.dtype(), region(meta, rank).size);
        stand_ins.emplace_back(i, Operand{.form = std::make_shared<plan::Form>(dense, meta)});
      } else {
        check_is_region(step.reads[i], meta, rank);
      }
    }
    check_no_repeats(step);
    for (size_t i = 0; i < step.writes.size(); ++i) {
      const Operand& written = step.writes[i];
      const Decision::Output& output = decision.outputs[i];
      require(written.meta() == output.meta && written.view().shape == output.region.shape,
              "a result is not what the op gives");
      require(op.works_in_place || written.view().is_contiguous(), "a result is not dense");
    }
    setup = decision.setup;
  }

  plan::Step step;
  const Op& op;
  /// For the operands of which only the meta counts, and that may never have had a region.
  std::vector<std::pair<size_t, Operand>> stand_ins;
  /// With the windows, which are not stored.
  std::shared_ptr<const KernelSetup> setup;
};

class StepChecker {
 public:
  explicit StepChecker(const plan::Plan& plan) : plan_(plan), fragment_(plan.fragment) {
    memories_.reserve(fragment_.buffers.size());
    for (int index = 0; index < std::ssize(fragment_.buffers); ++index) {
      const int block = fragment_.block_of(index);
      memories_.push_back(
          {block, fragment_.buffers[block].meta.device(), fragment_.buffers[index].is_written});
    }
  }

  void check(plan::Step& step) {
    for (const Operand& read : step.reads) check_operand(read);
    for (const Operand& written : step.writes) {
      check_operand(written);
      require(written.buffer != plan::kNoBuffer && memories_[written.buffer].is_written,
              "it writes to what it may not");
    }
    for (Scalar scalar : step.scalars) {
      const int64_t count = plan::is_drawn(scalar.slot()) ? std::ssize(plan_.draws) : plan_.numbers;
      require(scalar.slot() < 3 * count, "it reads a number that nothing gives");
    }
    require(step.moves.empty() != (step.kind == Kind::kTransfer), "only a transfer has moves");
    if (step.kind == Kind::kKernel) return check_kernel(step);
    check_no_repeats(step);
    if (step.kind == Kind::kCopy) check_copy(step);
    if (step.kind == Kind::kTransfer) check_transfer(step);
  }

 private:
  /// What each use of a buffer needs to know of it.
  struct Memory {
    int block;
    DeviceType device;
    bool is_written;
  };

  void check_operand(const Operand& operand) const {
    require(operand.buffer == plan::kNoBuffer ||
                memories_[operand.buffer].device == operand.meta().device(),
            "an operand is on another device than its memory");
    require(operand.offset % size_of(operand.view().dtype) == 0, "an operand is misaligned");
  }

  /// The validator has shown that live blocks are apart.
  void check_apart(const Operand& a, const Operand& b, bool may_be_same) const {
    if (a.buffer == plan::kNoBuffer || memories_[a.buffer].block != memories_[b.buffer].block)
      return;
    if (may_be_same && a.form == b.form && a.offset == b.offset) return;
    const auto located = [](const Operand& operand) {
      return operand.form->at(std::bit_cast<std::byte*>((uintptr_t{1} << 60) + operand.offset));
    };
    const View x = located(a), y = located(b);
    require((may_be_same && same_elements(x, y)) || !may_overlap(x, y), "its operands overlap");
  }

  /// Layers and micro-batches repeat a few kinds of step, and the reader gives those the same
  /// forms.
  const Approved& approved_like(const plan::Step& step) {
    Digest key = mix(std::bit_cast<uintptr_t>(step.op), step.setup->axes.digest(),
                     step.setup->ints.digest());
    for (const auto* operands : {&step.reads, &step.writes}) {
      for (const Operand& each : *operands) key = 31 * key + std::bit_cast<uintptr_t>(&*each.form);
    }
    if (const auto found = approved_.find(key); found != approved_.end()) {
      if (are_alike(found->second.step, step)) return found->second;
      approved_.erase(found);
    }
    return approved_.try_emplace(key, step, fragment_.rank).first->second;
  }

  void check_kernel(plan::Step& step) {
    const Approved& approved = approved_like(step);
    for (size_t i = 0; i < step.reads.size(); ++i) {
      require(step.reads[i].buffer != plan::kNoBuffer || has(approved.op.rule.meta_only, i),
              "an operand has no memory");
    }
    for (const auto& [index, stand_in] : approved.stand_ins) step.reads[index] = stand_in;
    for (size_t i = 0; i < step.writes.size(); ++i) {
      const Operand& written = step.writes[i];
      for (const Operand& read : step.reads) check_apart(read, written, approved.op.works_in_place);
      for (size_t other = 0; other < i; ++other) check_apart(step.writes[other], written, false);
    }
    step.setup = approved.setup;
  }

  static void check_copy(const plan::Step& step) {
    require(step.reads.size() == 1 && step.writes.size() == 1 &&
                step.reads[0].buffer != plan::kNoBuffer,
            "a copy has one operand and one result");
    const View &from = step.reads[0].view(), &to = step.writes[0].view();
    require(from.ndim() <= to.ndim(), "its operand has too many axes");
    for (int axis = 1; axis <= from.ndim(); ++axis) {
      const int64_t size = from.shape[from.ndim() - axis];
      require(size == 1 || size == to.shape[to.ndim() - axis], "its shapes differ");
    }
  }

  void check_transfer(const plan::Step& step) const {
    require(step.reads.size() == step.moves.size() && step.writes.size() == step.moves.size(),
            "each move has one operand and one result");
    for (size_t i = 0; i < step.moves.size(); ++i) {
      const auto& [source, target] = step.moves[i];
      require(source.is_global() && target.is_global() && step.reads[i].buffer != plan::kNoBuffer,
              "it moves what is not a global tensor");
      require(step.reduction != Reduction::kLogSumExp || is_floating(source.dtype()),
              "its reduction needs a floating dtype");
      const auto& first = step.moves[0];
      require(source.layout().lies_with(first.source.layout()) && target.lies_with(first.target) &&
                  step.reads[i].meta().device() == source.device() &&
                  step.writes[i].meta().device() == target.device(),
              "its moves are between different devices");
      check_is_region(step.reads[i], source, fragment_.rank);
      check_is_region(step.writes[i], source.with(target), fragment_.rank);
      check_apart(step.reads[i], step.writes[i], boxing::can_run_in_place(source.layout(), target));
    }
  }

  const plan::Plan& plan_;
  const plan::Fragment& fragment_;
  std::vector<Memory> memories_;
  std::unordered_map<Digest, Approved> approved_;
};

}  // namespace

void check_and_complete(plan::Plan& plan) {
  std::vector<plan::Step>& steps = plan.fragment.steps;
  size_t index = steps.size();
  try {
    check_buffers(plan);
    StepChecker checker(plan);
    for (index = 0; index < steps.size(); ++index) checker.check(steps[index]);
  } catch (const Error& error) {
    const std::string place =
        index < steps.size() ? text("step {}, {:?}: ", index, steps[index].op) : "";
    fail<ValueError>("invalid plan: {}{}", place, error.what());
  }
}

}  // namespace plait::graph
