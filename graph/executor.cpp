#include "graph/executor.h"

#include <bit>

#include "core/error.h"
#include "kernels/elementwise.h"
#include "ops/functions.h"
#include "ops/registry.h"
#include "worker/consistency.h"
#include "worker/views.h"

namespace plait::graph {
namespace {

using Kind = plan::Step::Kind;

std::vector<View> views_of(const std::vector<plan::Operand>& operands) {
  std::vector<View> views;
  views.reserve(operands.size());
  for (const plan::Operand& operand : operands) views.push_back(operand.view);
  return views;
}

/// Whether the two certainly have elements in common. For global ones, all ranks answer alike.
bool share_elements(const Tensor& a, const Tensor& b) {
  if (a.is_global() != b.is_global() || a.logical_view().numel() == 0 ||
      b.logical_view().numel() == 0)
    return false;
  if (a.is_global()) return &a.history() == &b.history() && a.id() == b.id();
  const View &x = a.view(), &y = b.view();
  const auto holds_start = [](const View& whole, const View& part) {
    return whole.is_contiguous() && std::less_equal()(whole.data, part.data) &&
           std::less()(part.data, whole.data + whole.nbytes());
  };
  return x.data == y.data || holds_start(x, y) || holds_start(y, x);
}

/// The graph writes to a copy of an input, where no other name for that memory would see it.
void check_not_shared(size_t index, const std::vector<Tensor>& inputs,
                      const std::vector<Variable>& variables) {
  const Tensor& input = inputs[index];
  const auto is_shared = [&](const Tensor& other) {
    return &other != &input && share_elements(input, other);
  };
  if (std::ranges::none_of(inputs, is_shared) &&
      std::ranges::none_of(variables, is_shared, &Variable::tensor))
    return;
  fail(
      "the graph called at {} writes to its input {}, which shares memory with another input or "
      "with its state; pass a clone()",
      input.worker().site(), index);
}

}  // namespace

Executor::Executor(Capture& capture, plan::Fragment fragment)
    : worker_(capture.worker()),
      fragment_(std::move(fragment)),
      variables_(capture.variables()),
      assumptions_(capture.assumptions()),
      draws_(capture.tape().draws),
      addresses_(fragment_.buffers.size()) {
  const auto allocate = [&](int64_t nbytes) {
    return own_memory_.emplace_back(Tensor::allocate(worker_, Meta({nbytes}, DType::kUInt8)))
        .view()
        .data;
  };
  std::byte* chunk = allocate(fragment_.chunk_bytes);
  for (size_t index = 0; index < addresses_.size(); ++index) {
    const plan::Buffer& buffer = fragment_.buffers[index];
    if (buffer.role == plan::Role::kAccumulator) addresses_[index] = allocate(buffer.nbytes);
    if (buffer.role == plan::Role::kChunk) addresses_[index] = chunk + buffer.offset;
  }
  for (int index = 0; index < std::ssize(addresses_); ++index) {
    addresses_[index] = addresses_[fragment_.block_of(index)];
  }
  for (const auto& [buffer, tensor] : variables_)
    addresses_[buffer] = tensor->storage->buffer.data();

  for (const plan::Step& step : fragment_.steps) {
    Prepared& prepared =
        prepared_.emplace_back(Prepared{.attrs = {step.axes, step.ints, step.dtype},
                                        .reads = views_of(step.reads),
                                        .writes = views_of(step.writes),
                                        .scalars = step.scalars});
    if (step.kind == Kind::kKernel) prepared.op = &ops::find(step.op);
    for (const auto& [source, target] : step.moves) {
      prepared.plans.push_back(worker_.decisions().plan(source, target));
    }
  }
}

bool Executor::is_current() const {
  return std::ranges::all_of(assumptions_, [](const Assumption& assumed) {
    const Tensor tensor = Tensor::from_watch(assumed.tensor);
    return !tensor || (tensor->storage.get() == assumed.storage && tensor.meta() == assumed.meta &&
                       same_elements(tensor.view(), assumed.view));
  });
}

void Executor::fill_slots(std::span<const Scalar> numbers) {
  slots_.resize(plan::number_slot(static_cast<int32_t>(std::max(numbers.size(), draws_.size()))));
  for (int32_t i = 0; i < std::ssize(numbers); ++i) slots_[plan::number_slot(i)] = numbers[i];
  for (int32_t i = 0; i < std::ssize(draws_); ++i) {
    const kernels::Draw draw = draws_[i].generator.next(worker_, draws_[i].is_global);
    slots_[plan::seed_slot(i)] = static_cast<int64_t>(draw.seed);
    slots_[plan::offset_slot(i)] = static_cast<int64_t>(draw.offset);
  }
}

/// Every transfer of a run carries this, so ranks that give it different operands are caught.
TensorId Executor::identify_run(const std::vector<Tensor>& inputs,
                                std::span<const Scalar> numbers) {
  Digest digest = fragment_.digest;
  for (const Tensor& input : inputs) {
    if (input.is_global()) digest = mix(digest, global_id(input));
  }
  for (const Variable& variable : variables_) {
    if (variable.tensor.is_global()) digest = mix(digest, global_id(variable.tensor));
  }
  for (Scalar number : numbers) digest = mix(digest, std::bit_cast<uint64_t>(number.as_double()));
  for (int32_t i = 0; i < std::ssize(draws_); ++i) {
    if (draws_[i].is_global) digest = mix(digest, slots_[plan::offset_slot(i)].as_int());
  }
  return {digest, 0};
}

std::vector<Tensor> Executor::run(
    const std::vector<Tensor>& inputs, std::span<const Scalar> numbers,
    const std::function<bool(const std::vector<Tensor>&)>& may_update) {
  PLAIT_ASSERT(inputs.size() == fragment_.inputs.size() && !is_running_);
  const Scoped running(is_running_, true);
  const Scoped no_grad(this_thread.grad_enabled, false);
  std::vector<Tensor> packed;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int buffer = fragment_.inputs[i];
    PLAIT_ASSERT(inputs[i].meta() == fragment_.buffers[buffer].meta);
    refresh(inputs[i]);
    if (fragment_.buffers[buffer].is_written) {
      check_writable("the graph", inputs[i], false);
      check_not_shared(i, inputs, variables_);
    }
    const bool is_usable =
        inputs[i].view().is_contiguous() && !fragment_.buffers[buffer].is_written;
    addresses_[buffer] =
        packed.emplace_back(is_usable ? inputs[i] : inputs[i].dense_copy()).view().data;
  }
  fill_slots(numbers);
  const TensorId run = identify_run(inputs, numbers);
  std::vector<Tensor> outputs;
  for (int buffer : fragment_.outputs) {
    const Tensor& output =
        outputs.emplace_back(Tensor::allocate(worker_, fragment_.buffers[buffer].meta));
    output->birth = {mix(run.structure, outputs.size()), 0};
    addresses_[buffer] = output.view().data;
  }

  run_steps(0, fragment_.update_start, run);
  if (!may_update || may_update(outputs)) run_steps(fragment_.update_start, prepared_.size(), run);

  for (const auto& [buffer, tensor] : variables_) {
    if (fragment_.buffers[buffer].is_written) count_write(tensor, run);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!fragment_.buffers[fragment_.inputs[i]].is_written) continue;
    packed[i]->birth = run;
    ops::assign(inputs[i], packed[i]);
  }
  return outputs;
}

void Executor::run_steps(size_t first, size_t end, TensorId run) {
  for (size_t index = first; index < end; ++index) {
    const plan::Step& step = fragment_.steps[index];
    Prepared& prepared = prepared_[index];
    const auto locate = [&](const std::vector<plan::Operand>& operands, std::vector<View>& views) {
      for (size_t i = 0; i < operands.size(); ++i) {
        if (operands[i].buffer == plan::kNoBuffer) continue;
        views[i].data = addresses_[operands[i].buffer] + operands[i].offset;
      }
    };
    locate(step.reads, prepared.reads);
    locate(step.writes, prepared.writes);
    run_step(step, prepared, run);
  }
}

void Executor::run_step(const plan::Step& step, Prepared& prepared, TensorId run) {
  Stream& stream = worker_.stream();
  const auto &reads = prepared.reads, &writes = prepared.writes;
  if (step.kind == Kind::kKernel) {
    for (size_t i = 0; i < step.scalars.size(); ++i) {
      if (const int32_t slot = step.scalars[i].slot(); slot >= 0)
        prepared.scalars[i] = slots_.at(slot);
    }
    prepared.op->kernel({*prepared.op, stream, reads, writes, step.read_windows, step.write_windows,
                         prepared.attrs, prepared.scalars});
  } else if (step.kind == Kind::kZero) {
    kernels::fill(stream, 0, writes[0]);
  } else if (step.kind == Kind::kCopy) {
    if (!same_elements(reads[0], writes[0])) kernels::copy(stream, reads[0], writes[0]);
  } else {
    SmallVector<boxing::Move, 1> moves;
    for (size_t i = 0; i < reads.size(); ++i) {
      moves.push_back({prepared.plans[i].get(), reads[i], writes[i], run});
    }
    const Scoped site(this_thread.forward_site, step.site);
    worker_.transfer(moves, step.op, step.reduction);
  }
}

}  // namespace plait::graph
