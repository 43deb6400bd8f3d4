#pragma once

#include "core/view.h"
#include "kernels/cpu/parallel.h"

namespace plait::kernels {

/// A walk that the CPU takes row by row. Along any one axis it goes upwards.
struct Loop : Walk {
  using Walk::Walk;
  explicit Loop(const Walk& walk) : Walk(walk) {}

  /// Calls `row(pointers, count)` on runs of elements that cover the positions [first, last).
  template <class Row>
  void walk(int64_t first, int64_t last, const Row& row) const {
    if (first == last) return;
    Pointers at = start;
    int64_t index[kMaxDims] = {};
    for (int64_t axis = 0, rest = first; rest != 0; rest /= axes[axis++].size) {
      index[axis] = rest % axes[axis].size;
      advance(at, axis, index[axis]);
    }
    while (true) {
      const int64_t count = std::min(axes[0].size - index[0], last - first);
      row(at, count);
      first += count;
      if (first == last) return;
      int axis = 0;
      do {
        advance(at, axis, -index[axis]);
        index[axis++] = 0;
      } while (index[axis] + 1 == axes[axis].size);
      ++index[axis];
      advance(at, axis, 1);
    }
  }

  /// Walks all positions, on several threads if there are many.
  template <class Row>
  void run(const Row& row, int64_t cost = 1) const {
    parallel_for(numel, cost, [&](int64_t first, int64_t last) { walk(first, last, row); });
  }

 private:
  void advance(Pointers& at, int64_t axis, int64_t count) const {
    for (int view = 0; view < kMaxViews; ++view) at[view] += count * axes[axis].steps[view];
  }
};

/// The number of elements if the views are small, dense and of one shape, or else -1. Making a
/// `Loop` over such views would take longer than the work on them.
inline int64_t small_dense_size(std::span<const View> inputs, const View& out) {
  for (const View& input : inputs) {
    if (input.ndim() != out.ndim()) return -1;
  }
  int64_t size = 1;
  for (int axis = out.ndim() - 1; axis >= 0; size *= out.shape[axis--]) {
    const auto is_dense = [&](const View& view) {
      return view.strides[axis] == size || view.shape[axis] == 1;
    };
    if (!is_dense(out)) return -1;
    for (const View& input : inputs) {
      if (input.shape[axis] != out.shape[axis] || !is_dense(input)) return -1;
    }
  }
  return size < kThreadWork ? size : -1;
}

/// The coordinates of a row-major `index`.
Dims unravel(int64_t index, const Dims& shape);

/// The part of `view` at a row-major `index` of its first `axes` axes, without those axes.
View item_at(const View& view, int axes, int64_t index);

}  // namespace plait::kernels
