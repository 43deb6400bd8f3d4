#pragma once

// One dense row, as a lane of its team sees it.

#include "kernels/cuda/teams.h"
#include "kernels/math.h"

namespace plait::kernels::cuda {

template <class S>
Grid row_grid(int64_t rows, int64_t width) {
  return team_grid(rows, divide_up(width, kPackSize<S>));
}

template <class S>
struct Row {
  using T = Computed<S>;

  /// Where this lane's packs start. Those of a long row start before it if that aligns them, which
  /// matters for a vocabulary of odd size.
  __device__ Range packs() const {
    constexpr int64_t kLong = 4096;
    const auto late =
        static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % kPackBytes / sizeof(S));
    return lane_packs<S>(width < kLong ? 0 : -late, width);
  }
  __device__ Values<S> load(int64_t column, T outside = 0) const {
    return load_pack(data, column, width, outside);
  }

  /// The team's sum of `term(column)`, which gives a pack.
  template <class Term>
  __device__ T sum(const Term& term) const {
    T total = 0;
    for (int64_t column : packs()) total += pack_sum(term(column));
    return team_sum(total);
  }

  /// The maximum. It passes over NaN, which suits callers whose sum becomes NaN anyway.
  __device__ T peak() const {
    T highest = -kInfinity<T>;
    for (int64_t column : packs()) {
      const Values<S> values = load(column, -kInfinity<T>);
      PLAIT_UNROLL
      for (int i = 0; i < kPackSize<S>; ++i) highest = std::fmax(highest, values[i]);
    }
    return team_join(highest, [](T a, T b) { return std::fmax(a, b); });
  }

  /// The sum of exp(x - shift).
  __device__ T exp_sum(T shift) const {
    return sum([&](int64_t column) {
      return each([&](T x) { return exp(x - shift); }, load(column, -kInfinity<T>));
    });
  }

  const S* data;
  int64_t width;
};

}  // namespace plait::kernels::cuda
