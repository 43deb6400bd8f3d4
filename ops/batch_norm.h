#pragma once

#include <utility>

#include "worker/tensor/tensor.h"

namespace plait::ops {

/// The mean and the biased variance of each channel of x[n, c, ...], with no gradient. A split
/// batch costs one all-reduce, or two for float64.
std::pair<Tensor, Tensor> batch_moments(const Tensor& x);

}  // namespace plait::ops
