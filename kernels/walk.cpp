#include "kernels/walk.h"

#include <algorithm>
#include <cstdlib>

namespace plait::kernels {
namespace {

bool continues(const Walk::Axis& inner, const Walk::Axis& outer) {
  for (int view = 0; view < Walk::kMaxViews; ++view) {
    if (outer.steps[view] != inner.steps[view] * inner.size) return false;
  }
  return true;
}

}  // namespace

Walk::Walk(std::span<const View* const> views) {
  const Dims& shape = views[0]->shape;
  for (size_t i = 0; i < views.size(); ++i) start[i] = views[i]->data;
  int count = 0;
  for (int from_end = 1; from_end <= shape.size(); ++from_end) {
    Axis axis{shape[shape.size() - from_end], {}};
    if (axis.size == 1) continue;
    numel *= axis.size;
    for (size_t i = 0; i < views.size(); ++i) {
      const View& view = *views[i];
      const int own = view.ndim() - from_end;
      if (own >= 0 && view.shape[own] != 1) axis.steps[i] = view.strides[own] * size_of(view.dtype);
    }
    int place = count++;
    for (; place > 0 && std::abs(axes[place - 1].steps[0]) > std::abs(axis.steps[0]); --place) {
      axes[place] = axes[place - 1];
    }
    axes[place] = axis;
  }
  if (count == 0) {
    axes[0] = {1, {}};
    for (size_t i = 0; i < views.size(); ++i) axes[0].steps[i] = size_of(views[i]->dtype);
  }
  axis_count = 1;
  for (int next = 1; next < count; ++next) {
    if (continues(axes[axis_count - 1], axes[next])) {
      axes[axis_count - 1].size *= axes[next].size;
    } else {
      axes[axis_count++] = axes[next];
    }
  }
}

Walk Walk::without(int axis) const {
  Walk rest = *this;
  rest.numel /= axes[axis].size;
  if (axis_count == 1) {
    rest.axes[0].size = 1;
  } else {
    std::copy(axes + axis + 1, axes + axis_count, rest.axes + axis);
    --rest.axis_count;
  }
  return rest;
}

int transposed_axis(const Walk& copy, DType from) {
  constexpr int kFrom = 1;
  if (std::abs(copy.steps()[kFrom]) <= size_of(from) || copy.axes[0].size < 4) return 0;
  for (int axis = 1; axis < copy.axis_count; ++axis) {
    if (copy.axes[axis].steps[kFrom] == size_of(from)) return axis;
  }
  return 0;
}

Dims memory_order(const View& x) {
  Dims order;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    order.push_back(axis);
    for (int i = axis; i > 0 && x.strides[order[i - 1]] < x.strides[axis]; --i) {
      std::swap(order[i - 1], order[i]);
    }
  }
  return order;
}

View as_rows(const View& view, int axis) {
  if (view.ndim() == 0) return View::dense(view.data, view.dtype, {1});
  Dims order;
  for (int other = 0; other < view.ndim(); ++other) {
    if (other != axis) order.push_back(other);
  }
  order.push_back(axis);
  return view.permuted(order);
}

}  // namespace plait::kernels
