#include "kernels/cpu/loop.h"

namespace plait::kernels {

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
