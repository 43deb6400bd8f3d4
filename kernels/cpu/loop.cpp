#include "kernels/cpu/loop.h"

#include <cstdlib>

namespace plait::kernels {
namespace {

bool continues(const Loop::Axis& inner, const Loop::Axis& outer) {
  for (int view = 0; view < Loop::kMaxViews; ++view) {
    if (outer.steps[view] != inner.steps[view] * inner.size) return false;
  }
  return true;
}

}  // namespace

Loop::Loop(std::span<const View* const> views) {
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

Loop Loop::without(int axis) const {
  Loop rest = *this;
  rest.numel /= axes[axis].size;
  if (axis_count == 1) {
    rest.axes[0].size = 1;
  } else {
    std::copy(axes + axis + 1, axes + axis_count, rest.axes + axis);
    --rest.axis_count;
  }
  return rest;
}

Dims unravel(int64_t index, const Dims& shape) {
  Dims coordinates = shape;
  for (int axis = shape.size() - 1; axis >= 0; index /= shape[axis--]) {
    coordinates[axis] = index % shape[axis];
  }
  return coordinates;
}

View item_at(const View& view, int axes, int64_t index) {
  View item{view.data, view.dtype, view.shape.slice(axes, view.ndim()),
            view.strides.slice(axes, view.ndim())};
  if (item.data == nullptr) return item;
  for (int axis = axes - 1; index != 0; index /= view.shape[axis--]) {
    item.data += index % view.shape[axis] * view.strides[axis] * size_of(view.dtype);
  }
  return item;
}

}  // namespace plait::kernels
