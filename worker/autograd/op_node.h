#pragma once

#include "worker/autograd/autograd.h"
#include "worker/autograd/recomputation.h"
#include "worker/dispatch/decision.h"

namespace plait {

/// The backward step of a primitive.
class OpNode : public Node {
 public:
  /// It saves copies of the inputs that share memory with a tensor in `overwritten`.
  OpNode(std::shared_ptr<const Decision> decision, std::span<const Tensor> inputs,
         std::span<const Tensor> boxed, std::span<const Scalar> scalars,
         std::span<const Tensor> overwritten);

  /// Becomes the source of the first result, and saves what the gradient reads of them.
  void adopt(std::span<const Tensor> results, bool are_targets);

  Tensors apply(Tensors grads, std::span<const uint8_t> needs) override;
  void release() override;

 private:
  SavedTensor save(const Tensor& tensor, bool copy) const;

  std::shared_ptr<const Decision> decision_;
  SmallVector<Scalar> scalars_;
  SmallVector<SavedTensor, 3> saved_inputs_, saved_outputs_;
  bool is_released_ = false;
};

}  // namespace plait
