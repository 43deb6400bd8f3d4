#include "worker/autograd/op_node.h"

#include "core/error.h"
#include "worker/thread_state.h"
#include "worker/worker.h"

namespace plait {
namespace {

/// The gradient of such a cast has float32 parts already, so reducing it later costs no more bytes.
bool narrows_float32(const Decision& decision, const Tensor& input) {
  return input.dtype() == DType::kFloat32 && is_16_bit_float(decision.outputs[0].meta.dtype()) &&
         input.worker().decisions().partial_sums() == PartialSums::kFloat32;
}

Node::Wants wants_of(const Decision& decision, const Tensor& input) {
  const Op& op = *decision.op;
  const bool takes_partial =
      op.rule.linear != 0 ||
      (op.passes_partial_to_leaf && (!input->edge.node || narrows_float32(decision, input)));
  return takes_partial ? Node::Wants::kSplitOrPartial : Node::Wants::kLikeOutput;
}

Tensor restore(const SavedTensor& saved, const Edge& edge) {
  if (!saved) return {};
  if (!this_thread.grad_enabled) return saved.get();
  Tensor tracked = saved.get().alias();
  set_edge(tracked, edge);
  return tracked;
}

}  // namespace

OpNode::OpNode(std::shared_ptr<const Decision> decision, std::span<const Tensor> inputs,
               std::span<const Tensor> boxed, std::span<const Scalar> scalars,
               std::span<const Tensor> overwritten)
    : Node(inputs[0].worker(), decision->op->name, inputs, wants_of(*decision, inputs[0])),
      decision_(std::move(decision)),
      scalars_(scalars.begin(), scalars.end()) {
  const Saves& saves = decision_->op->saves;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!has(saves.inputs, i) && !(saves.partners && i < 2 && inputs[1 - i].requires_grad())) {
      saved_inputs_.push_back({});
      continue;
    }
    // A gathered input is saved as it was, which is smaller. A reduced one is no larger than its
    // parts, and would cost a second reduction.
    const bool was_reduced = inputs[i].layout().has_partial() && !boxed[i].is(inputs[i]);
    const Tensor& kept = was_reduced ? boxed[i] : inputs[i];
    const auto shares = [&](const Tensor& target) {
      return &target.history() == &kept.history() || target->storage == kept->storage;
    };
    saved_inputs_.push_back(save(kept, std::ranges::any_of(overwritten, shares)));
  }
}

SavedTensor OpNode::save(const Tensor& tensor, bool copy) const {
  return {copy ? tensor.dense_copy() : tensor.alias(), name};
}

void OpNode::adopt(std::span<const Tensor> results, bool are_targets) {
  add_output(results[0]);
  const Mask wanted = decision_->op->saves.outputs;
  for (size_t i = 0; i < results.size() && wanted != 0; ++i) {
    // Carrying a write back to a base counts as more writes, so a view's value is copied.
    const bool copy = are_targets && results[i]->link;
    saved_outputs_.push_back(has(wanted, i) ? save(results[i], copy) : SavedTensor());
  }
}

Tensors OpNode::apply(Tensors grads, std::span<const uint8_t> needs) {
  const Op& op = *decision_->op;
  if (op.gradient == nullptr) fail("backward: the derivative of {} is not implemented", name);
  if (is_released_) {
    fail(
        "Trying to backward through the graph a second time, but what {} saved has been freed; "
        "pass retain_graph=True the first time",
        name);
  }
  Tensors in, out;
  for (size_t i = 0; i < saved_inputs_.size(); ++i)
    in.push_back(restore(saved_inputs_[i], next[i]));
  for (size_t i = 0; i < saved_outputs_.size(); ++i) {
    out.push_back(restore(saved_outputs_[i], i == 0 ? Edge{shared_from_this(), 0} : Edge{}));
  }
  Tensors results =
      op.gradient({grads[0], in, out, decision_->inputs, needs, decision_->attrs, scalars_});
  for (size_t i = 0; i < std::min(results.size(), needs.size()); ++i) {
    if (!results[i] || !needs[i]) continue;
    results[i] = worker.ops().sum_to_shape(results[i], decision_->inputs[i].shape());
  }
  return results;
}

void OpNode::release() {
  for (auto* list : {&saved_inputs_, &saved_outputs_}) {
    for (SavedTensor& saved : *list) is_released_ |= static_cast<bool>(std::exchange(saved, {}));
  }
}

}  // namespace plait
