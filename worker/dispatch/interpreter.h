#pragma once

// The one way through: decide, box the inputs, run the kernel on this rank's regions.

#include "worker/dispatch/op.h"

namespace plait {

Tensors call_all(const Op& op, List<Tensor> inputs, const Attrs& attrs = {},
                 List<Scalar> scalars = {});

inline Tensor call(const Op& op, List<Tensor> inputs, const Attrs& attrs = {},
                   List<Scalar> scalars = {}) {
  return std::move(call_all(op, inputs, attrs, scalars)[0]);
}

/// For an op with no inputs.
Tensor call_on(Worker& worker, const Op& op, const Attrs& attrs);

/// Writes the results into `targets`, which keep their layouts and may be inputs too. It throws
/// before it writes if a result has another shape, or a dtype of a higher kind.
void call_into(List<Tensor> targets, const Op& op, List<Tensor> inputs, const Attrs& attrs = {},
               List<Scalar> scalars = {});

/// op(first, second), on the memory of `first` if nothing else can see that.
Tensor call_reusing(const Op& op, Tensor first, const Tensor& second);

}  // namespace plait
