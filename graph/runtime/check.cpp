#include "graph/runtime/check.h"

#include <bit>
#include <memory_resource>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "graph/runtime/bound_plan.h"
#include "ops/registry.h"

namespace plait::graph {
namespace {

using plan::Access;
using plan::Call;
using plan::Form;
using plan::Role;
using Kind = plan::Step::Kind;

/// Apart, so that the checks of each operand are short enough to be inlined.
[[noreturn]] void refuse(const char* fault) { fail("{}", fault); }

inline void require(bool holds, const char* fault) {
  if (!holds) refuse(fault);
}

int64_t region_bytes(const plan::Buffer& buffer, int rank) {
  const Meta& meta = buffer.meta;
  return is_held(meta, rank) ? region(meta, rank).numel() * size_of(meta.stored_dtype()) : 0;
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
    const plan::Operand& place = variable.place;
    const Meta& meta = place.meta();
    const plan::Buffer& buffer = fragment.buffers[place.buffer];
    const auto [first, end] = place.form->extent;
    require(buffer.role == Role::kVariable && names.insert(variable.name.str()).second &&
                meta.device() == buffer.meta.device() &&
                place.view().shape == region(meta, fragment.rank).size &&
                (first == end || !is_held(meta, fragment.rank) ||
                 (place.offset % size_of(meta.stored_dtype()) == 0 && place.offset + first >= 0 &&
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

void check_is_region(const Form& operand, const Meta& meta, int rank) {
  Dims size = region(meta, rank).size;
  if (size.empty() && !is_held(meta, rank)) size = {0};
  require(operand.view.dtype == meta.stored_dtype() && operand.view.shape == size,
          "an operand is not this rank's region of its tensor");
}

void check_no_repeats(const Call& call) {
  for (const plan::FormPtr& written : call.writes) {
    const View& view = written->view;
    for (int axis = 0; axis < view.ndim(); ++axis) {
      require(view.strides[axis] != 0 || view.shape[axis] < 2 || view.numel() == 0,
              "a result repeats its elements");
    }
  }
}

/// It must be what its op's rule would make. It gets its windows, which are not stored.
const Op& check_and_complete_kernel(Call& call, int rank) {
  const Op& op = ops::find(call.op);
  require(op.kernel != nullptr, "its op has no kernel");
  std::vector<Meta> inputs;
  inputs.reserve(call.reads.size());
  for (const plan::FormPtr& read : call.reads) inputs.push_back(read->meta.stored());
  // The interpreter has widened the inputs of any other op that makes float32 parts.
  const bool writes_float32 = op.parts == Parts::kWrittenAsFloat32 && !call.writes.empty() &&
                              call.writes[0]->meta.has_float32_parts();
  const Decision decision = decide(op, attrs_of(*call.setup), inputs, rank, {},
                                   writes_float32 ? PartialSums::kFloat32 : PartialSums::k16Bits);
  require(decision.runs_here, "it is another rank's");
  require(std::cmp_equal(call.scalar_count, op.scalars), "it has the wrong count of numbers");
  require(call.writes.size() == decision.outputs.size(), "it has the wrong count of results");
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(!decision.boxings[i], "an operand is in a layout that the op cannot take");
    const Meta& meta = inputs[i];
    if (has(op.rule.meta_only, i)) {  // It may never have had a region.
      const View dense = View::dense(nullptr, meta.dtype(), region(meta, rank).size);
      call.reads[i] = std::make_shared<Form>(dense, meta);
    } else {
      check_is_region(*call.reads[i], meta, rank);
    }
  }
  check_no_repeats(call);
  for (size_t i = 0; i < call.writes.size(); ++i) {
    const Form& written = *call.writes[i];
    const Decision::Output& output = decision.outputs[i];
    require(
        written.meta.stored() == output.meta.stored() && written.view.shape == output.region.shape,
        "a result is not what the op gives");
    require(op.works_in_place || written.view.is_contiguous(), "a result is not dense");
  }
  call.setup = decision.setup;
  return op;
}

void check_copy(const Call& call) {
  require(call.reads.size() == 1 && call.writes.size() == 1,
          "a copy has one operand and one result");
  const View &from = call.reads[0]->view, &to = call.writes[0]->view;
  require(from.ndim() <= to.ndim(), "its operand has too many axes");
  for (int axis = 1; axis <= from.ndim(); ++axis) {
    const int64_t size = from.shape[from.ndim() - axis];
    require(size == 1 || size == to.shape[to.ndim() - axis], "its shapes differ");
  }
}

void check_transfer(const Call& call, int rank) {
  require(call.reads.size() == call.moves.size() && call.writes.size() == call.moves.size(),
          "each move has one operand and one result");
  for (size_t i = 0; i < call.moves.size(); ++i) {
    const auto& [source, target] = call.moves[i];
    require(source.is_global() && target.is_global(), "it moves what is not a global tensor");
    require(call.reduction != Reduction::kLogSumExp || is_floating(source.dtype()),
            "its reduction needs a floating dtype");
    require(!source.has_float32_parts(), "its move is not in the dtype of the parts");
    const auto& first = call.moves[0];
    require(source.layout().lies_with(first.source.layout()) && target.lies_with(first.target) &&
                call.reads[i]->meta.device() == source.device() &&
                call.writes[i]->meta.device() == target.device(),
            "its moves are between different devices");
    check_is_region(*call.reads[i], source, rank);
    check_is_region(*call.writes[i], source.with(target), rank);
  }
}

/// What holds wherever its operands lie. Returns its op, or null if it is no kernel.
const Op* check_and_complete_call(Call& call, int rank) {
  require(call.moves.empty() != (call.kind == Kind::kTransfer), "only a transfer has moves");
  if (call.kind == Kind::kKernel) return &check_and_complete_kernel(call, rank);
  check_no_repeats(call);
  if (call.kind == Kind::kCopy) check_copy(call);
  if (call.kind == Kind::kTransfer) check_transfer(call, rank);
  return nullptr;
}

/// Checks where the operands of a sound call lie, and the numbers that it gets.
class StepChecker {
 public:
  explicit StepChecker(const plan::Plan& plan) : plan_(plan) {
    const plan::Fragment& fragment = plan.fragment;
    memories_.reserve(fragment.buffers.size());
    for (int index = 0; index < std::ssize(fragment.buffers); ++index) {
      const int block = fragment.block_of(index);
      memories_.push_back(
          {block, fragment.buffers[block].meta.device(), fragment.buffers[index].is_written});
    }
  }

  void check(const plan::StepView& step, const Op* op) const {
    for (size_t i = 0; i < step.reads.size(); ++i) {
      check_operand(step.reads[i]);
      if (step.call.kind == Kind::kZero) continue;
      const bool has_memory = step.reads[i].buffer != plan::kNoBuffer;
      const bool is_read = op == nullptr || !has(op->rule.meta_only, i);
      require(has_memory == is_read,
              is_read ? "an operand has no memory" : "an operand has memory that is never read");
    }
    for (const Access written : step.writes) {
      check_operand(written);
      require(written.buffer != plan::kNoBuffer && memories_[written.buffer].is_written,
              "it writes to what it may not");
    }
    for (Scalar scalar : step.scalars) {
      const int64_t count = plan::is_drawn(scalar.slot()) ? std::ssize(plan_.draws) : plan_.numbers;
      require(scalar.slot() < 3 * count, "it reads a number that nothing gives");
    }
    for (size_t i = 0; op != nullptr && i < step.writes.size(); ++i) {
      const Access written = step.writes[i];
      for (const Access read : step.reads) check_apart(read, written, op->works_in_place);
      for (size_t other = 0; other < i; ++other) check_apart(step.writes[other], written, false);
    }
    for (size_t i = 0; i < step.call.moves.size(); ++i) {
      const auto& [source, target] = step.call.moves[i];
      check_apart(step.reads[i], step.writes[i], boxing::can_run_in_place(source.layout(), target));
    }
  }

 private:
  /// What each use of a buffer needs to know of it.
  struct Memory {
    int block;
    DeviceType device;
    bool is_written;
  };

  void check_operand(const Access& operand) const {
    require(operand.buffer == plan::kNoBuffer ||
                memories_[operand.buffer].device == operand.meta().device(),
            "an operand is on another device than its memory");
    require(operand.offset == 0 || operand.offset % size_of(operand.view().dtype) == 0,
            "an operand is misaligned");
  }

  /// The validator has shown that live blocks are apart.
  void check_apart(const Access& a, const Access& b, bool may_be_same) const {
    if (a.buffer == plan::kNoBuffer || memories_[a.buffer].block != memories_[b.buffer].block)
      return;
    if (may_be_same && a.form == b.form && a.offset == b.offset) return;
    const auto located = [](const Access& operand) {
      return operand.form->at(std::bit_cast<std::byte*>((uintptr_t{1} << 60) + operand.offset));
    };
    const View x = located(a), y = located(b);
    require((may_be_same && same_elements(x, y)) || !may_overlap(x, y), "its operands overlap");
  }

  const plan::Plan& plan_;
  std::vector<Memory> memories_;
};

}  // namespace

void check_and_complete(plan::Plan& plan) {
  plan::Steps& steps = plan.fragment.steps;
  size_t index = steps.size();
  try {
    check_buffers(plan);
    const StepChecker checker(plan);
    // A call is checked at its first step, which an error can then name.
    std::vector<std::optional<const Op*>> ops(steps.calls().size());
    for (index = 0; index < steps.size(); ++index) {
      const int call = steps[index].call_index;
      if (!ops[call]) ops[call] = check_and_complete_call(steps.call(call), plan.fragment.rank);
      checker.check(steps[index], *ops[call]);
    }
  } catch (const Error& error) {
    const std::string place =
        index < steps.size() ? text("step {}, {:?}: ", index, steps[index].call.op) : "";
    fail<ValueError>("invalid plan: {}{}", place, error.what());
  }
}

}  // namespace plait::graph
