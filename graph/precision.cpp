#include "graph/precision.h"

#include "ops/functions.h"

namespace plait::graph {
namespace {

constexpr std::string_view kNarrowOps[] = {"attention", "batched_matmul", "conv2d", "linear",
                                           "matmul"};
constexpr std::string_view kWideOps[] = {
    "cosh", "cumprod",    "cumsum", "exp",  "exp2",        "expm1",     "layer_norm",
    "log",  "log10",      "log1p",  "log2", "log_softmax", "logsumexp", "pow",
    "prod", "reciprocal", "rsqrt",  "sinh", "softmax",     "softplus",  "sum"};

}  // namespace

bool is_mixed_product(const Op& op, std::span<const Tensor> inputs, DType narrow) {
  return std::ranges::count(kNarrowOps, op.name) > 0 &&
         std::ranges::count(inputs, narrow, &Tensor::dtype) > 0;
}

Tensors in_mixed_precision(const Op& op, std::span<const Tensor> inputs, DType narrow) {
  Tensors converted(inputs.begin(), inputs.end());
  // An op with statistics among its inputs mixes the two dtypes on purpose.
  if (op.types.find('S') < op.types.find("->")) return converted;
  const auto is_in = [&](const auto& names) { return std::ranges::count(names, op.name) > 0; };
  const auto has = [&](DType dtype) {
    return std::ranges::count(inputs, dtype, &Tensor::dtype) > 0;
  };
  const bool narrows = is_in(kNarrowOps);
  // `pow` turns a square into a product.
  const bool is_square = std::string_view(op.name) == "mul" && inputs[0].is(inputs[1]);
  if (!narrows && !is_in(kWideOps) && !is_square && !has(DType::kFloat32)) return converted;
  for (Tensor& input : converted) {
    if (input.dtype() != (narrows ? DType::kFloat32 : narrow)) continue;
    input = ops::cast(input, narrows ? narrow : DType::kFloat32);
  }
  return converted;
}

}  // namespace plait::graph
