#pragma once

// From a thread's number to its elements of strided views.

#include <bit>

#include "kernels/cuda/platform.h"
#include "kernels/walk.h"

namespace plait::kernels::cuda {

/// Divides numbers that are not negative by multiplying (Granlund and Montgomery, 1994), since a
/// GPU has no instruction for it.
class Divisor {
 public:
  Divisor() = default;
  /// A `value` of 0 is taken as 1, for the sake of empty tensors.
  Divisor(int64_t value)  // NOLINT(google-explicit-constructor)
      : value_(std::max<int64_t>(value, 1)),
        shift_(static_cast<int>(std::bit_width(static_cast<uint64_t>(value_ - 1)))),
        magic_(static_cast<uint64_t>((((__uint128_t{1} << shift_) - value_) << 64) / value_) + 1) {}

  struct Result {
    int64_t quotient, remainder;
  };
  constexpr Result divide(int64_t number) const {
    const auto bits = static_cast<uint64_t>(number);
    const auto high = static_cast<uint64_t>(__uint128_t{bits} * magic_ >> 64);
    const auto quotient = static_cast<int64_t>((high + bits) >> shift_);
    return {quotient, number - quotient * value_};
  }
  constexpr int64_t value() const { return value_; }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint64_t magic_ = 1;
};

/// The first N views of a walk. A kernel takes it as `const __grid_constant__`.
template <int N>
struct Strided {
  Strided(const Walk& walk)  // NOLINT(google-explicit-constructor)
      : count(walk.numel), axis_count(walk.axis_count) {
    std::copy_n(walk.start.begin(), N, start);
    for (int axis = 0; axis < axis_count; ++axis) {
      if (axis + 1 < axis_count) sizes[axis] = walk.axes[axis].size;
      std::copy_n(walk.axes[axis].steps.begin(), N, steps[axis]);
    }
  }

  /// The bytes from each view's start to its element at `position` of the walk.
  __device__ std::array<int64_t, N> offsets(int64_t position) const {
    std::array<int64_t, N> sums{};
    const auto advance = [&](int axis, int64_t index) {
      PLAIT_UNROLL
      for (int view = 0; view < N; ++view) sums[view] += index * steps[axis][view];
    };
    PLAIT_NO_UNROLL
    for (int axis = 0; axis + 1 < axis_count; ++axis) {
      const auto [rest, index] = sizes[axis].divide(position);
      advance(axis, index);
      position = rest;
    }
    advance(axis_count - 1, position);
    return sums;
  }

  __device__ std::array<std::byte*, N> operator[](int64_t position) const {
    const std::array<int64_t, N> sums = offsets(position);
    std::array<std::byte*, N> at;
    PLAIT_UNROLL
    for (int view = 0; view < N; ++view) at[view] = start[view] + sums[view];
    return at;
  }

  int64_t count;
  int axis_count;
  std::byte* start[N];
  Divisor sizes[kMaxDims];
  int64_t steps[kMaxDims][N] = {};
};

/// Whether each row of one view of a walk starts at a multiple of `bytes`.
inline bool has_aligned_rows(const Walk& walk, int view, int64_t bytes) {
  auto bits = reinterpret_cast<uintptr_t>(walk.start[view]);
  for (int axis = 1; axis < walk.axis_count; ++axis) bits |= walk.axes[axis].steps[view];
  return bits % bytes == 0;
}

/// The walk over the whole groups of `size` elements in each row.
inline Walk in_groups(Walk walk, int64_t size) {
  Walk::Axis& row = walk.axes[0];
  walk.numel = walk.numel / row.size * (row.size / size);
  row.size /= size;
  for (int64_t& step : row.steps) step *= size;
  return walk;
}

/// The walk over what `in_groups` leaves at the end of each row.
inline Walk after_groups(Walk walk, int64_t size) {
  Walk::Axis& row = walk.axes[0];
  const int64_t left = row.size % size;
  for (int view = 0; view < Walk::kMaxViews; ++view) {
    walk.start[view] += (row.size - left) * row.steps[view];
  }
  walk.numel = walk.numel / row.size * left;
  row.size = left;
  return walk;
}

}  // namespace plait::kernels::cuda
