#pragma once

#include <optional>

#include "core/stream.h"
#include "core/view.h"

namespace plait::kernels::cuda {

/// out[i, m, n] = a[i, m, k] b[i, k, n] + bias[n], and plus its own values if it `accumulates`.
/// `out` has dense rows, and the operands' dtype or their `statistics_type`. A bias is dense.
struct Product {
  View a, b, out;
  std::optional<View> bias;
  bool accumulates = false;
};

void multiply(Stream& stream, const Product& product);

/// For floating operands with elements. False if cuBLASLt declines.
bool multiply_with_cublas(Stream& stream, const Product& product);

}  // namespace plait::kernels::cuda
