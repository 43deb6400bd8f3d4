#pragma once

#include "kernels/random.h"

namespace plait::kernels {

/// Drops from `count` dense values, which lie from the row-major `index` on in the whole tensor.
/// `out` may be `x`.
template <class T>
void drop_run(Draw draw, double p, int64_t index, const T* x, T* out, int64_t count);

}  // namespace plait::kernels
