#include "core/view.h"

#include <utility>

namespace plait {

View View::block(const Dims& offset, const Dims& size) const {
  View part{data, dtype, size, strides};
  if (data == nullptr || size.contains(0)) return part;
  for (int axis = 0; axis < ndim(); ++axis) {
    part.data += offset[axis] * strides[axis] * size_of(dtype);
  }
  return part;
}

View View::sliced(int axis, int64_t start, int64_t count, int64_t step) const {
  View part = block(Dims::filled(ndim(), 0).with(axis, start), shape.with(axis, count));
  if (count > 1) part.strides[axis] *= step;
  return part;
}

View View::permuted(const Dims& order) const {
  View result = *this;
  for (int axis = 0; axis < ndim(); ++axis) {
    result.shape[axis] = shape[order[axis]];
    result.strides[axis] = strides[order[axis]];
  }
  return result;
}

View View::expanded(const Dims& target) const {
  View result{data, dtype, target, Dims::filled(target.size(), 0)};
  const int added = target.size() - ndim();
  for (int axis = 0; axis < ndim(); ++axis) {
    if (shape[axis] == target[added + axis]) result.strides[added + axis] = strides[axis];
  }
  return result;
}

std::optional<View> View::reshaped(const Dims& target) const {
  View result = dense(data, dtype, target);
  if (is_contiguous()) return result;
  // From the last axis on, each new axis takes its elements from a run of evenly spaced ones.
  int next = ndim() - 1;
  int64_t run = 1, step = 1;
  for (int axis = target.size() - 1; axis >= 0; --axis) {
    while (run % target[axis] != 0) {
      while (shape[next] == 1) --next;
      if (run == 1) {
        step = strides[next];
      } else if (strides[next] != run * step) {
        return std::nullopt;
      }
      run *= shape[next--];
    }
    result.strides[axis] = step;
    step *= target[axis];
    run /= target[axis];
  }
  return result;
}

std::pair<int64_t, int64_t> extent_of(const View& view) {
  if (view.numel() == 0) return {0, 0};
  int64_t low = 0, high = 1;
  for (int axis = 0; axis < view.ndim(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis];
    (reach < 0 ? low : high) += reach;
  }
  return {low * size_of(view.dtype), high * size_of(view.dtype)};
}

bool may_overlap(const View& a, const View& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto [a_first, a_end] = extent_of(a);
  const auto [b_first, b_end] = extent_of(b);
  return a.data + a_first < b.data + b_end && b.data + b_first < a.data + a_end;
}

bool have_same_strides(const View& a, const View& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace plait
