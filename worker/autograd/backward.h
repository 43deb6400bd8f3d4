#pragma once

#include "worker/tensor/tensor.h"

namespace plait {

struct BackwardOptions {
  bool retain_graph = false;
  /// Records the backward pass, so that it can be differentiated in turn.
  bool create_graph = false;
  /// If there are any, only their gradients are computed.
  std::span<const Tensor> inputs;
  /// Whether gradients are added to the tensors' own, or returned.
  bool accumulate = true;
};

/// Runs the backward pass from `roots`. A null gradient is 1, for a root of one element. Without
/// `accumulate` it returns the gradients of the inputs, each in its layout, or null if unused.
std::vector<Tensor> backward(std::span<const Tensor> roots, std::span<const Tensor> grads,
                             const BackwardOptions& options = {});

}  // namespace plait
