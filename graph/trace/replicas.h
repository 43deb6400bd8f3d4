#pragma once

// What a trace does in place of the hooks of DistributedDataParallel.

#include "worker/tensor/tensor.h"

namespace plait::graph {

/// The op that their transfers name.
inline constexpr const char* kDataParallel = "DistributedDataParallel";

/// The sums over all ranks of these local tensors, in buckets. A trace records them.
std::vector<Tensor> sum_over_ranks(std::span<const Tensor> addends);

/// Overwrites these local tensors with those of rank 0. A trace records that.
void take_from_first_rank(std::span<const Tensor> tensors);

}  // namespace plait::graph
