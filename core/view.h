#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "core/dims.h"
#include "core/dtype.h"

namespace plait {

/// Strided memory that something else owns. Strides count elements, and may be zero or negative.
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;

  static View dense(void* data, DType dtype, const Dims& shape) {
    return {static_cast<std::byte*>(data), dtype, shape, contiguous_strides(shape)};
  }

  int ndim() const { return shape.size(); }
  int64_t numel() const { return shape.product(); }
  int64_t nbytes() const { return numel() * size_of(dtype); }
  bool is_contiguous() const { return plait::is_contiguous(shape, strides); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }

  /// The block of `size` elements that starts at `offset`.
  View block(const Dims& offset, const Dims& size) const;
  /// `count` elements along `axis`, `step` apart.
  View sliced(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  View permuted(const Dims& order) const;
  /// Repeats the elements as broadcasting does.
  View expanded(const Dims& target) const;
  /// The same elements in another shape, if strides can express that.
  std::optional<View> reshaped(const Dims& target) const;
};

/// The bytes from a view's lowest element to the end of its highest, as offsets from its `data`.
std::pair<int64_t, int64_t> extent_of(const View& view);
/// Whether the address ranges that two views span meet.
bool may_overlap(const View& a, const View& b);
/// Whether two views would give the same addresses if they started at the same one.
bool have_same_strides(const View& a, const View& b);
/// Whether two views give the same address for every index.
inline bool same_elements(const View& a, const View& b) {
  return a.data == b.data && have_same_strides(a, b);
}

/// Where a view lies in the global tensor of which it is a region.
struct Window {
  Dims offset;
  Dims whole;

  bool operator==(const Window&) const = default;
};

/// What a kernel is told besides its operands and its numbers.
struct KernelSetup {
  Dims axes, ints;
  DType dtype = DType::kFloat32;
  std::vector<Window> in_windows, out_windows;

  bool operator==(const KernelSetup&) const = default;
};

}  // namespace plait
