#pragma once

// How every device goes through strided memory.

#include <array>
#include <span>

#include "core/view.h"

namespace plait::kernels {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

/// The number of elements in the axes [first, last).
inline int64_t extent(const Dims& shape, int first, int last) {
  int64_t count = 1;
  for (int axis = first; axis < last; ++axis) count *= shape[axis];
  return count;
}

/// A walk over several strided views at once, in as few and as long rows as they allow. The views
/// are broadcast to the shape of the first, and the axes are ordered as that one lies in memory.
struct Walk {
  static constexpr int kMaxViews = 4;
  using Pointers = std::array<std::byte*, kMaxViews>;
  using Steps = std::array<int64_t, kMaxViews>;

  struct Axis {
    int64_t size;
    Steps steps;  ///< In bytes, for each view.
  };

  explicit Walk(std::span<const View* const> views);
  Walk(std::initializer_list<const View*> views) : Walk(std::span(views.begin(), views.size())) {}

  /// The bytes between the elements of a row, for each view.
  const Steps& steps() const { return axes[0].steps; }
  /// The same walk with one axis held at its start.
  Walk without(int axis) const;

  int64_t numel = 1;
  int axis_count = 0;   ///< At least 1.
  Axis axes[kMaxDims];  ///< Innermost first.
  Pointers start{};
};

/// For a copy, which is a walk over its target and its source: an outer axis along which the source
/// is dense while its rows are not, or 0.
int transposed_axis(const Walk& copy, DType from);

/// The axes of `x` from the outermost in memory to the innermost.
Dims memory_order(const View& x);

/// Moves `axis` to the end. A view of no dimensions becomes one row of one element.
View as_rows(const View& view, int axis);

}  // namespace plait::kernels
