#pragma once

#include "worker/autograd/autograd.h"
#include "worker/autograd/recomputation.h"
#include "worker/dispatch/decision.h"

namespace plait {

/// The backward step of a primitive.
///
/// The gradient of a float32 tensor that was cast to 16 bits is not rounded on its way back from a
/// product or a sum. Over a split axis it could not be, short of a reduction for each use.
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
  static bool leads_to_float32(const Edge& edge);
  bool carries_float32(std::span<const Tensor> inputs) const;
  SavedTensor save(const Tensor& tensor, bool copy) const;

  std::shared_ptr<const Decision> decision_;
  SmallVector<Scalar> scalars_;
  SmallVector<SavedTensor, 3> saved_inputs_, saved_outputs_;
  bool is_released_ = false;
  /// Its result has 16 bits, but it takes a float32 gradient: it is a cast from float32, or a
  /// linear function of such casts.
  bool takes_float32_ = false;
};

}  // namespace plait
