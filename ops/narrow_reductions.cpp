// Reductions whose int64 results would otherwise need an int64 copy of their input.

#include "kernels/blockwise.h"
#include "kernels/reduce.h"
#include "ops/defining.h"

namespace plait::ops {
namespace {

/// None is linear: partial sums of narrow integers wrap, and so have to be added up first.
const Op& widening(const char* name, Reduction kind, void (*refine)(const ShapeCall&),
                   void (*kernel)(K)) {
  return define({
      .name = name,
      .rule = {.text = "... -> ...",
               .reduction = kind,
               .note = kind == Reduction::kSum ? "a split, reduced axis gives partial_sum"
                                               : "a split, reduced axis costs an all-reduce"},
      .types = "T -> I",
      .accepts = Accepts::kIntegral,
      .axes = -1,
      .refine = refine,
      .kernel = kernel,
  });
}

void reduce_as_int64(K c) { kernels::reduce(c.stream, c.op.rule.reduction, c.in[0], c.out[0]); }

void refine_count(const ShapeCall& c) {
  if (size_of(c.inputs[0].dtype()) != 1) {
    fail("{} takes one byte an element, not {}; compare with 0 first", c.op, c.inputs[0].dtype());
  }
  drop_reduced_axes(c);
}

/// Kernels read any byte but zero as true.
void count_bytes(K c) {
  View flags = c.in[0];
  flags.dtype = DType::kBool;
  kernels::reduce(c.stream, Reduction::kSum, flags, c.out[0]);
}

[[maybe_unused]] const Op* const kWidening[] = {
    &widening("integer_sum", Reduction::kSum, drop_reduced_axes, reduce_as_int64),
    &widening("integer_prod", Reduction::kProduct, drop_reduced_axes, reduce_as_int64),
    &widening("count_nonzero", Reduction::kSum, refine_count, count_bytes),
};

// The inputs are a tensor and its amax, or its amin if the integer is 0. Ranks that share a reduced
// axis exchange only their best positions.
[[maybe_unused]] const Op& kFirstExtreme = define({
    .name = "first_extreme",
    .rule = {.text = "..., ... -> ...",
             .reduction = Reduction::kMin,
             .note = "a split, reduced axis costs an all-reduce"},
    .types = "T T -> I",
    .axes = -1,
    .ints = 1,
    .refine =
        [](const ShapeCall& c) {
          const Dims& axes = c.attrs.axes;
          Dims kept = c.shape(0);
          for (int64_t axis : axes) kept[axis] = 1;
          const bool are_all = axes.size() == kept.size() && std::ranges::is_sorted(axes);
          if (c.shape(1) != kept || axes.empty() || (axes.size() > 1 && !are_all)) {
            fail("{}: {} is not shape {} reduced along one axis or all, which are {}", c.op,
                 c.shape(1), c.shape(0), axes);
          }
          drop_reduced_axes(c);
        },
    .kernel =
        [](K c) {
          if (c.out[0].numel() == 0) return;
          kernels::first_extreme(c.stream, c.attrs.ints[0] != 0 ? Reduction::kMax : Reduction::kMin,
                                 c.in[0], c.in_windows[0], c.attrs.axes, c.in[1], c.out[0]);
        },
});

}  // namespace
}  // namespace plait::ops
