#include <numeric>

#include "ops/defining.h"

namespace plait::ops {
namespace {

/// Pairs the first axis of each run of merged or divided axes. Their regions hold the same
/// elements if the sizes are equal, or if both split evenly.
void pair_reshaped_axes(const ShapeCall& c) {
  const Dims &from = c.shape(0), &to = c.attrs.ints;
  if (from.product() != to.product()) {
    fail("reshape: shape {} is invalid for input of size {}", to, from.product());
  }
  Dims &from_labels = c.factors.inputs[0], &to_labels = c.factors.outputs[0];
  from_labels = Dims::filled(from.size(), Factors::kNone);
  to_labels = Dims::filled(to.size(), Factors::kNone);
  c.output_shape() = to;
  for (int i = 0, j = 0; i < from.size() && j < to.size();) {
    int64_t a = from[i], b = to[j];
    if (a != b && (a == 1 || b == 1)) {
      ++(a == 1 ? i : j);
      continue;
    }
    if (a != b && from.contains(0)) return;
    from_labels[i++] = to_labels[j++] =
        c.factors.add({.size = a, .divisible = a == b ? 0 : std::gcd(a, b)});
    while (a != b) a < b ? a *= from[i++] : b *= to[j++];
  }
}

const Op& kReshape = define({
    .name = "reshape",
    .rule = {.text = "... -> ...",
             .linear = kAll,
             .note = "the first of some merged or divided axes may be split, if evenly"},
    .ints = -1,
    .refine = pair_reshaped_axes,
    .view = [](const View& x, const Attrs&, const Dims& shape) { return x.reshaped(shape); },
    .write_back = [](const Tensor& base, const Tensor& view,
                     const Attrs&) { return reshape(view, base.shape()); },
    .gradient = [](const GradCall& g) -> Tensors { return {reshape(g.dy, g.shape(0))}; },
});

void check_order(const Dims& order, const Dims& shape) {
  if (order.size() == shape.size()) return;
  fail("permute: the order {} does not name each axis of shape {}", order, shape);
}

Dims inverse_of(const Dims& order) {
  Dims inverse = order;
  for (int axis = 0; axis < order.size(); ++axis) inverse[order[axis]] = axis;
  return inverse;
}

const Op& kPermute = define({
    .name = "permute",
    .rule = {.text = "... -> ...", .linear = kAll, .note = "the axes are reordered"},
    .axes = -1,
    .refine =
        [](const ShapeCall& c) {
          check_order(c.attrs.axes, c.shape(0));
          for (int axis = 0; axis < c.attrs.axes.size(); ++axis) {
            c.factors.outputs[0][axis] = c.factors.inputs[0][c.attrs.axes[axis]];
            c.output_shape()[axis] = c.shape(0)[c.attrs.axes[axis]];
          }
        },
    .view = [](const View& x, const Attrs& attrs,
               const Dims&) { return std::optional(x.permuted(attrs.axes)); },
    .write_back = [](const Tensor&, const Tensor& view,
                     const Attrs& attrs) { return permute(view, inverse_of(attrs.axes)); },
    .gradient = [](const GradCall& g) -> Tensors {
      return {permute(g.dy, inverse_of(g.attrs.axes))};
    },
});

void match_expanded_axes(const ShapeCall& c) {
  const Dims &from = c.shape(0), &to = c.attrs.ints;
  const int added = to.size() - from.size();
  if (added < 0) fail("expand: shape {} has fewer dimensions than the tensor's {}", to, from);
  c.output_shape() = to;
  c.factors.outputs[0] = Dims::filled(to.size(), Factors::kNone);
  for (int axis = 0; axis < from.size(); ++axis) {
    if (from[axis] == to[added + axis]) {
      c.factors.outputs[0][added + axis] = c.factors.inputs[0][axis];
    } else if (from[axis] == 1) {
      c.factors.inputs[0][axis] = Factors::kNone;
    } else {
      fail("expand: shape {} cannot be broadcast to {}; only a size of 1 can grow", from, to);
    }
  }
}

const Op& kExpand = define({
    .name = "expand",
    .rule = {.text = "... -> ...", .linear = kAll, .note = "an axis that grows stays whole"},
    .ints = -1,
    .refine = match_expanded_axes,
    .view = [](const View& x, const Attrs&,
               const Dims& shape) { return std::optional(x.expanded(shape)); },
    // A write to repeated elements has been refused by now.
    .write_back =
        [](const Tensor& base, const Tensor& view, const Attrs&) {
          return view.shape().contains(0) ? base : reshape(view, base.shape());
        },
    .gradient = [](const GradCall& g) -> Tensors { return {g.dy}; },
});

// The integers are the start, the step and the count.
const Op& kNarrow = define({
    .name = "narrow",
    .rule = {.text = "A... _ B... -> A... _ B...", .sized = "A", .linear = kAll},
    .axes = 1,
    .ints = 3,
    .refine =
        [](const ShapeCall& c) {
          const int64_t axis = c.attrs.axes[0], count = c.attrs.ints[2];
          check_slice(c, count, c.shape(0)[axis]);
          c.output_shape()[axis] = count;
        },
    .view =
        [](const View& x, const Attrs& a, const Dims&) {
          return std::optional(x.sliced(a.axes[0], a.ints[0], a.ints[2], a.ints[1]));
        },
    .write_back =
        [](const Tensor& base, const Tensor& view, const Attrs& a) {
          return call(find("slice_scatter"), {base, view}, {a.axes, a.ints.slice(0, 2)});
        },
    .gradient = [](const GradCall& g) -> Tensors {
      return {
          call(find("widen"), {g.dy}, {g.attrs.axes, g.attrs.ints.with(2, g.shape(0)[g.axis()])})};
    },
});

Tensor on_diagonal(const Tensor& values, const Operand& elsewhere) {
  const int64_t size = values.shape().back();
  const Layout whole = values.layout().replicated();
  const Tensor columns = empty(values.worker(), Meta({size}, DType::kInt64, whole));
  arange(columns, 0, 1);
  Dims spread = values.shape();
  spread.push_back(1);
  const Tensor is_diagonal = apply("eq", {reshape(columns, {size, 1}), columns});
  return where(is_diagonal, reshape(values, spread), elsewhere);
}

[[maybe_unused]] const Op& kDiagonal = define({
    .name = "diagonal",
    .rule = {.text = "... n! n -> ... n", .linear = kAll},
    .view =
        [](const View& x, const Attrs&, const Dims& shape) {
          View diagonal = x;
          diagonal.shape = shape;
          diagonal.strides = x.strides.slice(0, shape.size());
          diagonal.strides[shape.size() - 1] += x.strides.back();
          return std::optional(diagonal);
        },
    .write_back = [](const Tensor& base, const Tensor& view,
                     const Attrs&) { return on_diagonal(view, base); },
    .gradient = [](const GradCall& g) -> Tensors { return {on_diagonal(g.dy, 0)}; },
});

const Op& kDetach = define({
    .name = "detach",
    .rule = {.text = "... -> ...", .linear = kAll},
    .view = [](const View& x, const Attrs&, const Dims&) { return std::optional(x); },
    .write_back = [](const Tensor&, const Tensor& view, const Attrs&) { return view; },
    .stops_gradient = true,
});

Dims resolve_shape(const char* op, const Tensor& x, const Dims& shape) {
  const int64_t numel = x.shape().product();
  int open = -1;
  int64_t known = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == -1 && open < 0) {
      open = axis;
    } else if (shape[axis] < 0 || __builtin_mul_overflow(known, shape[axis], &known)) {
      fail("{}: shape {} is invalid; sizes cannot be negative, but for one -1", op, shape);
    }
  }
  if (open < 0 ? known != numel : known == 0 || numel % known != 0) {
    fail("{}: shape {} is invalid for input of size {}, with shape {}", op, shape, numel,
         x.shape());
  }
  return open < 0 ? shape : shape.with(open, numel / known);
}

}  // namespace

Tensor reshape(const Tensor& x, const Dims& shape) {
  const Dims target = resolve_shape("reshape", x, shape);
  return call(kReshape, {x.logical_view().reshaped(target) ? x : clone(x)}, {.ints = target});
}

Tensor view(const Tensor& x, const Dims& shape) {
  const Dims target = resolve_shape("view", x, shape);
  if (!x.logical_view().reshaped(target)) {
    fail(
        "view size is not compatible with input tensor's size and stride: shape {} with strides "
        "{} cannot be seen as {}; use reshape() instead",
        x.shape(), x.logical_view().strides, target);
  }
  return call(kReshape, {x}, {.ints = target});
}

Tensor permute(const Tensor& x, const Dims& order) {
  check_order(order, x.shape());
  Dims axes;
  for (int64_t axis : order) axes.push_back(wrap_axis("permute", axis, x.ndim()));
  return call(kPermute, {x}, {.axes = axes});
}

Tensor transpose(const Tensor& x, int64_t first, int64_t second) {
  const int a = wrap_axis("transpose", first, x.ndim()),
            b = wrap_axis("transpose", second, x.ndim());
  Dims order;
  for (int axis = 0; axis < x.ndim(); ++axis) order.push_back(axis == a ? b : axis == b ? a : axis);
  return call(kPermute, {x}, {.axes = order});
}

Tensor expand(const Tensor& x, const Dims& shape) {
  Dims target = shape;
  const int added = shape.size() - x.ndim();
  for (int axis = 0; axis < x.ndim() && added >= 0; ++axis) {
    if (shape[added + axis] == -1) target[added + axis] = x.shape()[axis];
  }
  return call(kExpand, {x}, {.ints = target});
}

Tensor narrow(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  if (x.ndim() == 0) fail("narrow: cannot be applied to a 0-dim tensor");
  const int along = wrap_axis("narrow", axis, x.ndim());
  // The whole of an axis may stay split.
  if (start == 0 && step == 1 && count == x.shape()[along]) return expand(x, x.shape());
  return call(kNarrow, {x}, {{along}, {start, step, count}});
}

Tensor detach(const Tensor& x) { return call(kDetach, {x}); }

}  // namespace plait::ops
