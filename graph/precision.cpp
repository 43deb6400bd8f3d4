#include "graph/precision.h"

#include "ops/functions.h"

namespace plait::graph {
namespace {

constexpr std::string_view kNarrowOps[] = {"attention", "batched_matmul", "conv2d", "linear",
                                           "matmul"};
constexpr std::string_view kWideOps[] = {
    "cumprod", "cumsum", "exp",   "layer_norm", "log",     "log1p",    "log_softmax", "logsumexp",
    "pow",     "prod",   "rsqrt", "reciprocal", "softmax", "softplus", "sum"};

}  // namespace

Tensors in_mixed_precision(const Op& op, std::span<const Tensor> inputs, DType narrow) {
  Tensors converted(inputs.begin(), inputs.end());
  // An op with statistics among its inputs mixes the two dtypes on purpose.
  if (op.types.find('S') < op.types.find("->")) return converted;
  const auto is_in = [&](const auto& names) { return std::ranges::count(names, op.name) > 0; };
  const auto has = [&](DType dtype) {
    return std::ranges::count(inputs, dtype, &Tensor::dtype) > 0;
  };
  const bool narrows = is_in(kNarrowOps);
  if (!narrows && !is_in(kWideOps) && !has(DType::kFloat32)) return converted;
  for (Tensor& input : converted) {
    if (input.dtype() != (narrows ? DType::kFloat32 : narrow)) continue;
    input = ops::cast(input, narrows ? narrow : DType::kFloat32);
  }
  return converted;
}

}  // namespace plait::graph
