#pragma once

// Rows that are each worked on by a team of threads: a part of a warp, a warp or a block. Along x
// a block has the lanes of a team, and along y its teams.

#include <bit>

#include "kernels/cuda/elements.h"
#include "kernels/cuda/launch.h"

namespace plait::kernels::cuda {

/// A kernel of teams is declared with `__launch_bounds__(kMaxTeamSize)`.
inline constexpr int kMaxTeamSize = 512;

/// The grid for `rows` rows of `loads` loads each. The size of a team depends on `loads` alone, and
/// so does the order in which it adds.
inline Grid team_grid(int64_t rows, int64_t loads) {
  const auto power_of_two = [](int64_t least, int64_t low, int64_t high) {
    return std::bit_ceil(static_cast<unsigned>(std::clamp(least, low, high)));
  };
  constexpr int64_t kLoadsEach = 4;
  const unsigned lanes = loads <= kWarpSize
                             ? power_of_two(loads, 1, kWarpSize)
                             : power_of_two(divide_up(loads, kLoadsEach), kWarpSize, kMaxTeamSize);
  const unsigned teams =
      lanes > kWarpSize ? 1 : power_of_two(rows, kWarpSize / lanes, kBlockSize / lanes);
  return Grid::of_blocks(divide_up(rows, teams), {lanes, teams});
}

/// Calls `body(row, is_real)` for this team's rows. All threads of a block make the same number of
/// calls, so a team that has run out gets row 0, and must write nothing.
template <class Body>
__device__ void each_team_row(int64_t rows, const Body& body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t first = int64_t{blockIdx.x} * blockDim.y; first < rows; first += step) {
    const int64_t row = first + threadIdx.y;
    body(row < rows ? row : 0, row < rows);
  }
}

/// The columns in [first, last) at which this lane's packs start.
template <class S>
__device__ Range lane_packs(int64_t first, int64_t last) {
  return {first + int64_t{threadIdx.x} * kPackSize<S>, last, int64_t{blockDim.x} * kPackSize<S>};
}

/// The `value` of the lane whose number differs by the bits of `distance`.
template <class T>
__device__ T exchange(const T& value, int distance) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
  PLAIT_UNROLL
  for (size_t i = 0; i < words.size(); ++i) words[i] = __shfl_xor_sync(~0U, words[i], distance);
  return std::bit_cast<T>(words);
}

/// Joins the values of a team's lanes as a balanced tree, and gives each lane the result. All
/// threads of the block must call it, and `join` must not mind the order of its operands.
template <class T, class Join>
__device__ T team_join(T value, const Join& join) {
  const auto across = [&](int lanes) {
    PLAIT_NO_UNROLL
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      value = join(value, exchange(value, distance));
    }
  };
  const int lanes = static_cast<int>(blockDim.x), warps = lanes / kWarpSize;
  across(warps > 0 ? kWarpSize : lanes);
  if (warps <= 1) return value;
  __shared__ T of_warps[kMaxTeamSize / kWarpSize];
  __syncthreads();  // the call before may still be reading
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warps[threadIdx.x & (warps - 1)];
  across(warps);
  return value;
}

template <class T>
__device__ T team_sum(T value) {
  return team_join(value, [](T a, T b) { return a + b; });
}

/// Joins the items of a pack, in short chains.
template <class T, int N, class Join>
__device__ T pack_join(Pack<T, N> pack, const Join& join) {
  PLAIT_UNROLL
  for (int i = N - 1; i > 0; --i) pack[i & (i - 1)] = join(pack[i & (i - 1)], pack[i]);
  return pack[0];
}

template <class T, int N>
__device__ T pack_sum(const Pack<T, N>& pack) {
  return pack_join(pack, [](T a, T b) { return a + b; });
}

}  // namespace plait::kernels::cuda
