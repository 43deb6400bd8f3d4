#pragma once

// Mixed precision: the dtypes that an op's inputs are cast to while `flow.autocast` is on.

#include "worker/dispatch/op.h"

namespace plait {

/// The dtype that an op of this precision computes in on `device`, if its inputs all have `given`.
DType autocast_dtype(Precision precision, DType given, DeviceType device);

/// The inputs in the dtypes that this thread's autocast gives them. The casts are differentiable.
Tensors autocast_inputs(const Op& op, std::span<const Tensor> inputs);

}  // namespace plait
