#include "kernels/blockwise.h"

#include <algorithm>

#include "core/allocator.h"
#include "kernels/elementwise.h"
#include "kernels/reduce.h"
#include "kernels/walk.h"

namespace plait::kernels {
namespace {

/// Dense working memory on the stream's device.
struct Temporary {
  Temporary(Stream& stream, DType dtype, const Dims& shape)
      : buffer(stream.scratch(), shape.product() * size_of(dtype)),
        view(View::dense(buffer.data(), dtype, shape)) {}

  Buffer buffer;
  View view;
};

/// The outermost axis keeps the halves dense. Halves of a reduced axis need a second result, so a
/// large result is cut instead.
int axis_to_halve(const View& x, const View& out) {
  const Dims& shape = out.numel() > kMostWidened / 256 ? out.shape : x.shape;
  const Dims order = memory_order(x);
  return static_cast<int>(
      *std::ranges::find_if(order, [&](int64_t axis) { return shape[axis] > 1; }));
}

void apply(Stream& stream, std::string_view function, std::initializer_list<View> inputs,
           const View& out, Scalar parameter = 0) {
  map(stream, *find_map(function), {inputs.begin(), inputs.size()}, out, {parameter, 0});
}

/// Writes the row-major index within the region.
void find_in_region(Stream& stream, Reduction reduction, const View& x, const Dims& axes,
                    const View& out) {
  if (axes.size() == 1) return arg_reduce(stream, reduction, x, static_cast<int>(axes[0]), out);
  const View index = View::dense(out.data, out.dtype, {1});
  if (const std::optional<View> line = x.reshaped({x.numel()})) {
    return arg_reduce(stream, reduction, *line, 0, index);
  }
  const Temporary dense(stream, x.dtype, x.shape);
  copy(stream, x, dense.view);
  find_in_region(stream, reduction, dense.view, axes, out);
}

}  // namespace

void reduce_in_blocks(Stream& stream, Reduction reduction, const View& x, const View& out) {
  if (x.numel() <= kMostWidened) return reduce(stream, reduction, x, out);
  const int axis = axis_to_halve(x, out);
  const int64_t half = x.shape[axis] / 2, rest = x.shape[axis] - half;
  const View first = x.sliced(axis, 0, half), second = x.sliced(axis, half, rest);
  if (out.shape[axis] > 1) {
    reduce_in_blocks(stream, reduction, first, out.sliced(axis, 0, half));
    return reduce_in_blocks(stream, reduction, second, out.sliced(axis, half, rest));
  }
  reduce_in_blocks(stream, reduction, first, out);
  const Temporary other(stream, out.dtype, out.shape);
  reduce_in_blocks(stream, reduction, second, other.view);
  combine_on(stream, reduction, out, other.view, out);
}

void first_extreme(Stream& stream, Reduction reduction, const View& x, const Window& window,
                   const Dims& axes, const View& best, const View& out) {
  int64_t count = 1;
  for (const int64_t axis : axes) count *= window.whole[axis];
  if (x.numel() == 0) return fill(stream, count, out);
  find_in_region(stream, reduction, x, axes, out);

  // From the region's index to the tensor's. Each step along an axis of the region skips what the
  // region lacks of the next axis.
  const Temporary number(stream, DType::kInt64, {}), skipped(stream, DType::kInt64, out.shape);
  const auto constant = [&](int64_t value) {
    fill(stream, value, number.view);
    return number.view;
  };
  const Temporary own(stream, DType::kInt64, out.shape);
  copy(stream, out, own.view);
  int64_t start = 0, own_stride = 1, stride = 1;
  for (int i = axes.size() - 1; i >= 0; --i) {
    const int64_t size = x.shape[axes[i]], whole = window.whole[axes[i]];
    start += window.offset[axes[i]] * stride;
    own_stride *= size;
    if (i > 0 && size != whole) {
      apply(stream, "floor_divide", {own.view, constant(own_stride)}, skipped.view);
      apply(stream, "scale", {skipped.view}, skipped.view, (whole - size) * stride);
      apply(stream, "add", {out, skipped.view}, out);
    }
    stride *= whole;
  }
  apply(stream, "add", {out, constant(start)}, out);

  const Temporary value(stream, x.dtype, out.shape);
  const Temporary wins(stream, DType::kBool, out.shape), is_nan(stream, DType::kBool, out.shape);
  reduce(stream, reduction, x, value.view);
  apply(stream, "eq", {value.view, best}, wins.view);
  apply(stream, "isnan", {value.view}, is_nan.view);
  apply(stream, "bitwise_or", {wins.view, is_nan.view}, wins.view);
  apply(stream, "where", {wins.view, out, constant(count)}, out);
}

}  // namespace plait::kernels
