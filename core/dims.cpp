#include "core/dims.h"

#include <fmt/ranges.h>

#include "core/error.h"

namespace plait {

std::string Dims::str() const {
  return fmt::format("({}{})", fmt::join(begin(), end(), ", "), size_ == 1 ? "," : "");
}

void Dims::refuse_more() { fail("a tensor has at most {} dimensions", kMaxDims); }

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t step = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

bool is_contiguous(const Dims& shape, const Dims& strides) {
  int64_t step = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != step) return shape.contains(0);
    step *= shape[axis];
  }
  return true;
}

int wrap_axis(const char* op, int64_t axis, int ndim) {
  const int count = std::max(ndim, 1);
  if (axis < -count || axis >= count) {
    fail<IndexError>("{}: Dimension out of range (expected to be in range of [{}, {}], but got {})",
                     op, -count, count - 1, axis);
  }
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

}  // namespace plait
