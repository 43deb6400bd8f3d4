// Reading and writing by index tensors. The indexed axis may be split: each rank reads zeros for
// the positions that it lacks, which leaves a partial sum.

#include "kernels/elementwise.h"
#include "kernels/index.h"
#include "ops/defining.h"

namespace plait::ops {
namespace {

using kernels::Write;

constexpr std::string_view kPutRule = "A... I... B..., I..., A... v B... -> A... v B...";

/// The indexed tensor is always the last input.
kernels::IndexedAxis indexed_axis(const KernelCall& c, bool from_end) {
  const Window& window = c.in_windows.back();
  return {c.op.name, c.axis(), window.offset[c.axis()], window.whole[c.axis()], from_end};
}

Tensors take_gradient(G g) {
  const Tensor table = meta_tensor(g.dy.worker(), g.input_metas[1]);
  return {Tensor(), call(find("index_grad"), {g.dy, g.in[0], table}, g.attrs)};
}

template <bool kFromEnd>
const Op& take(const char* name) {
  return define({
      .name = name,
      .rule = {.text = "I..., A... v B... -> A... I... B...", .sized = "A", .linear = 0b10},
      .types = "I T -> T",
      .axes = 1,
      .kernel =
          [](const KernelCall& c) {
            kernels::take(c.stream, c.in[1], indexed_axis(c, kFromEnd), c.in[0], c.out[0]);
          },
      .parts = Parts::kExact,
      .saves = {.inputs = 0b01},
      .gradient = take_gradient,
  });
}

const Op& kIndex = take<true>("index");

// Its last input only says how the table lies, so that each rank makes just its own rows.
[[maybe_unused]] const Op& kIndexGrad = define({
    .name = "index_grad",
    .rule = {.text = kPutRule, .sized = "A", .linear = 0b001, .meta_only = 0b100},
    .types = "T I T -> T",
    .axes = 1,
    .kernel =
        [](const KernelCall& c) {
          kernels::fill(c.stream, 0, c.out[0]);
          kernels::put(c.stream, Write::kAdd, c.in[0], indexed_axis(c, true), c.in[1], c.out[0]);
        },
    .saves = {.inputs = 0b010},
    .gradient = [](G g) -> Tensors {
      return {call(kIndex, {g.in[1], g.dy}, g.attrs), Tensor(), no_influence(g, 2)};
    },
});

const Op& kGather = define({
    .name = "gather",
    .rule = {.text = "A... i B..., A... v B... -> A... i B...", .sized = "A", .linear = 0b10},
    .types = "I T -> T",
    .axes = 1,
    .kernel =
        [](const KernelCall& c) {
          kernels::gather(c.stream, c.in[1], indexed_axis(c, false), c.in[0], c.out[0]);
        },
    .parts = Parts::kExact,
    .saves = {.inputs = 0b01},
    .gradient = [](G g) -> Tensors {
      const Tensor zeros = zeros_like(g.dy.worker(), g.input_metas[1]);
      return {Tensor(), call(find("scatter_add"), {g.dy, g.in[0], zeros}, g.attrs)};
    },
});

/// Writes values into a copy of a base: by element if `kScatters`, or else by slice.
template <bool kScatters, Write kWrite>
const Op& writer(const char* name, std::string_view rule) {
  return define({
      .name = name,
      .rule = {.text = rule, .sized = "A", .linear = 0b101, .addends = 0b100},
      .types = "T I T -> T",
      .axes = 1,
      .kernel =
          [](const KernelCall& c) {
            kernels::copy(c.stream, c.in[2], c.out[0]);
            (kScatters ? kernels::scatter : kernels::put)(
                c.stream, kWrite, c.in[0], indexed_axis(c, !kScatters), c.in[1], c.out[0]);
          },
      .saves = {.inputs = 0b010},
      .gradient = [](G g) -> Tensors {
        const auto read = [&] {
          return call(kScatters ? kGather : kIndex, {g.in[1], g.dy}, g.attrs);
        };
        const auto rest = [&] {
          if (kWrite == Write::kAdd) return g.dy;
          const Tensor zeros = zeros_like(g.dy.worker(), g.input_metas[0]);
          return call(find(kScatters ? "scatter" : "index_put"), {zeros, g.in[1], g.dy}, g.attrs);
        };
        return {g.when(0, read), Tensor(), g.when(2, rest)};
      },
  });
}

// An assignment cannot split its indices: only one rank can know which of them comes last.
[[maybe_unused]] const Op* const kOthers[] = {
    &take<false>("embedding"),
    &take<false>("index_select"),
    &writer<false, Write::kAdd>("index_add", kPutRule),
    &writer<false, Write::kAssign>("index_put",
                                   "A... I...! B..., I..., A... v B... -> A... v B..."),
    &writer<true, Write::kAdd>("scatter_add",
                               "A... i B..., A... i B..., A... v B... -> A... v B..."),
    &writer<true, Write::kAssign>("scatter",
                                  "A... i! B..., A... i B..., A... v B... -> A... v B..."),
};

}  // namespace
}  // namespace plait::ops
