// The part of Capture that collects gradients, and unrolls the micro-batches.

#include <map>

#include "core/error.h"
#include "graph/capture.h"
#include "ops/functions.h"
#include "worker/autograd.h"
#include "worker/casts.h"
#include "worker/views.h"
#include "worker/worker.h"

namespace plait::graph {

void Capture::collect_gradient(const Tensor& parameter, const std::string& name,
                               std::optional<Layout> layout, bool accumulates) {
  refresh(parameter);
  Collected* collected = collected_.emplace_back(new Collected{parameter, name}).get();
  grad_slot(parameter).after_accumulation.add(
      [this, collected, layout = std::move(layout), accumulates](const Tensor&) {
        take_gradient(*collected, layout, accumulates);
      });
}

void Capture::take_gradient(Collected& collected, const std::optional<Layout>& layout,
                            bool accumulates) {
  for (Tensor& arrived : take_grad(collected.parameter)) {
    Tensor part = layout ? to_global(arrived, *layout) : arrived;
    arrived = {};
    if (!accumulates) {
      collected.parts.push_back(std::move(part));
      continue;
    }
    auto total = std::ranges::find(collected.parts, part.meta(), &Tensor::meta);
    if (total == collected.parts.end()) {
      const Scoped at_the_start(phase_, Phase::kPrologue);
      total = collected.parts.insert(total, Tensor::allocate(worker_, part.meta()));
      plan::Buffer& buffer = tape_.buffers[buffer_of(*total)];
      buffer.role = plan::Role::kAccumulator;
      buffer.name = {collected.name, "-grad"};
      zero(*total);
    }
    call_into({*total}, *worker_.ops().add, {*total, part});
  }
}

void Capture::return_gradients() {
  const Scoped no_grad(this_thread.grad_enabled, false);
  for (const auto& collected : std::exchange(collected_, {})) {
    GradSlot& slot = grad_slot(collected->parameter);
    slot.after_accumulation = {};
    for (Tensor& part : collected->parts) {
      Tensors grads;
      grads.push_back(std::move(part));
      slot.apply(std::move(grads), {});
    }
  }
}

std::vector<Tensor> Capture::repeat(std::span<const Tensor> inputs,
                                    std::span<const Tensor> replacements,
                                    std::span<const Tensor> results) {
  const auto is_body = [](const Entry& entry) {
    return entry.micro_batch == 0 &&
           (entry.phase == Phase::kForward || entry.phase == Phase::kBackward);
  };
  // A result may be a variable that nothing has used yet.
  for (const Tensor& result : results) buffer_of(result);
  // What the prologue made is shared by all micro-batches, as variables and accumulators are.
  std::vector<int> renamed(tape_.buffers.size(), plan::kNoBuffer);
  for (Entry& entry : tape_.entries) {
    if (entry.phase != Phase::kPrologue) continue;
    entry.for_each_operand(
        [&](const plan::Operand& used, bool) { renamed[used.buffer] = used.buffer; });
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    PLAIT_ASSERT(inputs[i].meta() == replacements[i].meta());
    renamed[buffer_of(inputs[i])] = buffer_of(replacements[i]);
  }
  const int micro_batch = micro_batches_++;
  const auto rename = [&](int buffer) {
    if (renamed[buffer] != plan::kNoBuffer) return renamed[buffer];
    if (tape_.buffers[buffer].role != plan::Role::kChunk) return buffer;
    renamed[buffer] = tape_.add_buffer_like(buffer);
    plan::Name& name = tape_.buffers.back().name;
    name = {name.str(), "/", std::to_string(micro_batch)};
    return renamed[buffer];
  };

  std::map<int32_t, int32_t> draws;
  std::map<int, int> checkpoints;
  for (size_t i = 0, count = tape_.entries.size(); i < count; ++i) {
    if (!is_body(tape_.entries[i])) continue;
    Entry entry = tape_.entries[i];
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

  std::vector<Tensor> again;
  for (const Tensor& result : results) {
    const int64_t offset = operand(result).offset;
    const Tensor& same = again.emplace_back(result.alias());
    if (result->storage->trace == 0) continue;
    same->storage = storage_for(rename(buffer_of(result)));
    same->view.data = same->storage->buffer.data() + offset;
  }
  return again;
}

}  // namespace plait::graph
