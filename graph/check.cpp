#include "graph/check.h"

#include <bit>
#include <unordered_set>

#include "core/error.h"
#include "graph/bound_plan.h"
#include "ops/registry.h"

namespace plait::graph {
namespace {

using plan::Operand;
using plan::Role;
using Kind = plan::Step::Kind;

void require(bool holds, const char* fault) {
  if (!holds) fail("{}", fault);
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
  std::unordered_set<std::string_view> names(plan.variables.size());
  for (const plan::Variable& variable : plan.variables) {
    const plan::Buffer& buffer = fragment.buffers[variable.buffer];
    const auto [first, end] = extent_of(region_view(variable, fragment.rank, nullptr));
    require(buffer.role == Role::kVariable && names.insert(variable.name).second &&
                variable.meta.device() == buffer.meta.device() &&
                (first == end || !is_held(variable.meta, fragment.rank) ||
                 (variable.offset % size_of(variable.meta.dtype()) == 0 &&
                  variable.offset + first >= 0 && variable.offset + end <= buffer.nbytes)),
            "a variable does not fit its buffer");
    is_listed[variable.buffer] = true;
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

class StepChecker {
 public:
  explicit StepChecker(const plan::Plan& plan) : plan_(plan), fragment_(plan.fragment) {
    // A buffer comes after the one whose memory it takes, by its first step but not by its index.
    blocks_.assign(fragment_.buffers.size(), plan::kNoBuffer);
    std::vector<int> chain;
    for (int index = 0; index < std::ssize(blocks_); ++index) {
      int at = index;
      for (; blocks_[at] == plan::kNoBuffer && earlier(at) != plan::kNoBuffer; at = earlier(at)) {
        chain.push_back(at);
      }
      if (blocks_[at] == plan::kNoBuffer) blocks_[at] = at;
      for (int link : chain) blocks_[link] = blocks_[at];
      chain.clear();
    }
  }

  void check(plan::Step& step) {
    for (const Operand& read : step.reads) check_operand(read);
    for (const Operand& written : step.writes) check_writable(written);
    for (Scalar scalar : step.scalars) {
      const int64_t count = plan::is_drawn(scalar.slot()) ? std::ssize(plan_.draws) : plan_.numbers;
      require(scalar.slot() < 3 * count, "it reads a number that nothing gives");
    }
    require(step.moves.empty() != (step.kind == Kind::kTransfer), "only a transfer has moves");
    if (step.kind == Kind::kKernel) check_kernel(step);
    if (step.kind == Kind::kCopy) check_copy(step);
    if (step.kind == Kind::kTransfer) check_transfer(step);
  }

 private:
  int earlier(int buffer) const { return fragment_.buffers[buffer].in_place_of; }

  void check_operand(const Operand& operand) const {
    require(operand.buffer == plan::kNoBuffer ||
                fragment_.buffers[blocks_[operand.buffer]].meta.device() == operand.meta().device(),
            "an operand is on another device than its memory");
    require(operand.offset % size_of(operand.view().dtype) == 0, "an operand is misaligned");
  }

  void check_writable(const Operand& written) const {
    check_operand(written);
    require(written.buffer != plan::kNoBuffer && fragment_.buffers[written.buffer].is_written,
            "it writes to what it may not");
    const View& view = written.view();
    for (int axis = 0; axis < view.ndim(); ++axis) {
      require(view.strides[axis] != 0 || view.shape[axis] < 2 || view.numel() == 0,
              "a result repeats its elements");
    }
  }

  /// The validator has shown that live blocks are apart.
  void check_apart(const Operand& a, const Operand& b, bool may_be_same) const {
    if (a.buffer == plan::kNoBuffer || blocks_[a.buffer] != blocks_[b.buffer]) return;
    const auto located = [](const Operand& operand) {
      View view = operand.view();
      view.data = std::bit_cast<std::byte*>((uintptr_t{1} << 60) + operand.offset);
      return view;
    };
    const View x = located(a), y = located(b);
    require((may_be_same && same_elements(x, y)) || !may_overlap(x, y), "its operands overlap");
  }

  void check_is_region(const Operand& operand, const Meta& meta) const {
    Dims size = region(meta, fragment_.rank).size;
    if (size.empty() && !is_held(meta, fragment_.rank)) size = {0};
    require(operand.view().dtype == meta.dtype() && operand.view().shape == size,
            "an operand is not this rank's region of its tensor");
  }

  const Decision& decision_for(const plan::Step& step) {
    const Op*& known = ops_[step.op];
    if (known == nullptr) known = &ops::find(step.op);
    const Op& op = *known;
    require(op.kernel != nullptr, "its op has no kernel");
    const Attrs attrs = attrs_of(step);
    Digest key = mix(std::bit_cast<uintptr_t>(&op), attrs.digest());
    for (const Operand& read : step.reads) key = mix(key, read.meta().digest());
    const auto found = decisions_.find(key);
    if (found != decisions_.end() && found->second.op == &op && found->second.attrs == attrs &&
        std::ranges::equal(found->second.inputs, step.reads, {}, {}, &Operand::meta)) {
      return found->second;
    }
    std::vector<Meta> inputs;
    inputs.reserve(step.reads.size());
    for (const Operand& read : step.reads) inputs.push_back(read.meta());
    return decisions_.insert_or_assign(key, decide(op, attrs, inputs, fragment_.rank))
        .first->second;
  }

  void check_kernel(plan::Step& step) {
    const Decision& decision = decision_for(step);
    const Op& op = *decision.op;
    require(decision.runs_here, "it is another rank's");
    require(std::ssize(step.scalars) == op.scalars, "it has the wrong count of numbers");
    require(step.writes.size() == decision.outputs.size(), "it has the wrong count of results");
    for (size_t i = 0; i < step.reads.size(); ++i) {
      require(!decision.boxings[i], "an operand is in a layout that the op cannot take");
      if (has(op.rule.meta_only, i)) {
        // Only its meta counts, and it may never have had a region.
        const Meta& meta = decision.inputs[i];
        const Dims size = region(meta, fragment_.rank).size;
        step.reads[i] = {
            .form = std::make_shared<plan::Form>(View::dense(nullptr, meta.dtype(), size), meta)};
        continue;
      }
      require(step.reads[i].buffer != plan::kNoBuffer, "an operand has no memory");
      if (regions_.insert(step.reads[i].form.get()).second) {
        check_is_region(step.reads[i], decision.inputs[i]);
      }
    }
    for (size_t i = 0; i < step.writes.size(); ++i) {
      const Operand& written = step.writes[i];
      const Decision::Output& output = decision.outputs[i];
      require(written.meta() == output.meta && written.view().shape == output.region.shape,
              "a result is not what the op gives");
      require(op.works_in_place || written.view().is_contiguous(), "a result is not dense");
      for (const Operand& read : step.reads) check_apart(read, written, op.works_in_place);
      for (size_t other = 0; other < i; ++other) check_apart(step.writes[other], written, false);
    }
    step.windows = decision.windows;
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
      check_is_region(step.reads[i], source);
      check_is_region(step.writes[i], source.with(target));
      check_apart(step.reads[i], step.writes[i], boxing::can_run_in_place(source.layout(), target));
    }
  }

  const plan::Plan& plan_;
  const plan::Fragment& fragment_;
  std::vector<int> blocks_;
  /// Those that have been found to be the regions of their metas.
  std::unordered_set<const plan::Form*> regions_;
  std::unordered_map<const char*, const Op*> ops_;
  std::unordered_map<Digest, Decision> decisions_;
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
