#pragma once

#include "worker/op.h"

namespace plait::graph {

/// The inputs as mixed precision wants them: `narrow` for a product, float32 for an op that adds up
/// many numbers or has a wide range, and float32 where any other op gets both.
Tensors in_mixed_precision(const Op& op, std::span<const Tensor> inputs, DType narrow);

/// Whether `op` is a product, and some of its inputs are narrow already.
bool is_mixed_product(const Op& op, std::span<const Tensor> inputs, DType narrow);

}  // namespace plait::graph
