#pragma once

// A float16 or bfloat16 partial sum may keep its parts in float32; see Meta::has_float32_parts.
// Kernels and transfers know nothing of that. They get tensors of one dtype in memory, which the
// functions here make.

#include "worker/dispatch/decision.h"

namespace plait {

/// The meta that `route` gives `source`, in the source's own dtype.
Meta meta_after(const Meta& source, const boxing::Route& route);

/// `tensor` itself if its memory has the dtype that `meta` stores, or else a converted copy with
/// that meta and the same id. The two have one shape and layout.
Tensor stored_as(const Tensor& tensor, const Meta& meta);

/// A kernel's inputs with float32 in place of 16 bits.
Tensors widened_inputs(const Op& op, std::span<const Tensor> inputs);
/// The results that have float32 in memory, and new float32 tensors in place of the 16-bit ones.
Tensors widened_results(std::span<const Tensor> results);

}  // namespace plait
