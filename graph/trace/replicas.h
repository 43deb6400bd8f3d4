#pragma once

// What a graph has to know or do about tensors of which each rank has a copy.

#include "worker/tensor/tensor.h"

namespace plait::graph {

/// The sums over all ranks of these local tensors, in buckets. A trace records them.
std::vector<Tensor> sum_over_ranks(std::span<const Tensor> addends);

/// Overwrites these local tensors with those of rank 0. A trace records that.
void take_from_first_rank(std::span<const Tensor> tensors);

/// For each of the global `parameters`, whether it is a view of a larger tensor, or has the memory
/// of another of those in `held`. All the ranks of `held` call it, and get the same answer.
std::vector<bool> share_memory(std::span<const Tensor> parameters, std::span<const Tensor> held);

}  // namespace plait::graph
