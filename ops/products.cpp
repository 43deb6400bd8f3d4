// The three products over groups of axes are each other's gradients. None merges axes, so an uneven
// split of a batch survives, and a weight's gradient is laid out as the weight is.

#include "kernels/product.h"
#include "ops/defining.h"
#include "worker/dispatch/autocast.h"

namespace plait::ops {
namespace {

/// The view with its first `count` axes moved to the end.
View rotated(const View& x, int count) {
  Dims order;
  for (int axis = 0; axis < x.ndim(); ++axis) order.push_back((axis + count) % x.ndim());
  return x.permuted(order);
}

void multiply(const KernelCall& c, const View& a, const View& b) {
  kernels::dot(c.stream, a, b, c.axis(), optional_input(c, 2), c.out[0]);
}

const Op& product(const char* name, std::string_view rule, void (*kernel)(const KernelCall&),
                  Tensors (*gradient)(G)) {
  return define({
      .name = name,
      .rule = {.text = rule, .sized = "K", .addends = 0b100},
      .accepts = Accepts::kNumbers,
      .precision = Precision::k16Bits,
      .axes = 1,
      .kernel = kernel,
      .parts = Parts::kWrittenAsFloat32,
      .saves = {.partners = true},
      .gradient = gradient,
  });
}

/// How many axes of an input reach the output.
int kept_axes(G g, size_t input) { return g.shape(input).size() - g.axis(); }

Tensor contract(const Op& op, const Tensor& a, const Tensor& b, int64_t summed_axes,
                const Tensor& bias = {}) {
  const Attrs attrs{.axes = {summed_axes}};
  return bias ? call(op, {a, b, bias}, attrs) : call(op, {a, b}, attrs);
}

Tensors matmul_gradient(G g);
Tensors linear_gradient(G g);
Tensors outer_sum_gradient(G g);

const Op& kMatmul = product(
    "matmul", "M... K..., K... N..., N...? -> M... N...",
    [](const KernelCall& c) { multiply(c, c.in[0], c.in[1]); }, matmul_gradient);

const Op& kLinear = product(
    "linear", "M... K..., N... K..., N...? -> M... N...",
    [](const KernelCall& c) { multiply(c, c.in[0], rotated(c.in[1], c.in[1].ndim() - c.axis())); },
    linear_gradient);

const Op& kOuterSum = product(
    "outer_sum", "K... M..., K... N... -> M... N...",
    [](const KernelCall& c) { multiply(c, rotated(c.in[0], c.axis()), c.in[1]); },
    outer_sum_gradient);

Tensors matmul_gradient(G g) {
  return {g.when(0, [&] { return contract(kLinear, g.dy, g.in[1], kept_axes(g, 1)); }),
          g.when(1, [&] { return contract(kOuterSum, g.in[0], g.dy, kept_axes(g, 0)); }), g.dy};
}

Tensors linear_gradient(G g) {
  return {g.when(0, [&] { return contract(kMatmul, g.dy, g.in[1], kept_axes(g, 1)); }),
          g.when(1, [&] { return contract(kOuterSum, g.dy, g.in[0], kept_axes(g, 0)); }), g.dy};
}

Tensors outer_sum_gradient(G g) {
  return {g.when(0, [&] { return contract(kLinear, g.in[1], g.dy, kept_axes(g, 1)); }),
          g.when(1, [&] { return contract(kMatmul, g.in[0], g.dy, kept_axes(g, 0)); })};
}

const Op& kBatchedMatmul = define({
    .name = "batched_matmul",
    .rule = {.text = "... m k, ... k n -> ... m n"},
    .accepts = Accepts::kNumbers,
    .precision = Precision::k16Bits,
    .kernel = [](const KernelCall& c) { kernels::matmul(c.stream, c.in[0], c.in[1], c.out[0]); },
    .parts = Parts::kWrittenAsFloat32,
    .saves = {.partners = true},
    .gradient = [](G g) -> Tensors {
      return {g.when(0,
                     [&] {
                       return call(kBatchedMatmul, {g.dy, transpose(g.in[1], -1, -2)});
                     }),
              g.when(1, [&] {
                return call(kBatchedMatmul, {transpose(g.in[0], -1, -2), g.dy});
              })};
    },
});

void check_inner_sizes(const char* op, const Tensor& a, const Tensor& b, int axis_of_b) {
  if (a.ndim() == 0 || b.ndim() == 0) {
    fail("{}: both arguments need to be at least 1D, but their shapes are {} and {}", op, a.shape(),
         b.shape());
  }
  if (a.shape().back() == b.shape()[axis_of_b]) return;
  fail("{}: shapes {} and {} cannot be multiplied, since {} is not {}; transpose or reshape one",
       op, a.shape(), b.shape(), a.shape().back(), b.shape()[axis_of_b]);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  check_inner_sizes("matmul", a, b, std::max(b.ndim() - 2, 0));
  if (b.ndim() <= 2) return contract(kMatmul, a, b, 1);
  if (a.ndim() == 1) return contract(kMatmul, transpose(b, -1, -2), a, 1);
  return call(kBatchedMatmul, {a, b});
}

Tensor dot(const Tensor& a, const Tensor& b, int64_t summed_axes, const Tensor& bias) {
  return contract(kMatmul, a, b, summed_axes, bias);
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check_inner_sizes("linear", x, weight, std::max(weight.ndim() - 1, 0));
  if (!bias || bias.shape() == weight.shape().slice(0, weight.ndim() - 1)) {
    return contract(kLinear, x, weight, 1, bias);
  }
  return contract(kLinear, x, weight, 1) +
         cast(bias, autocast_dtype(kLinear.precision, bias.dtype(), bias.device()));
}

}  // namespace plait::ops
