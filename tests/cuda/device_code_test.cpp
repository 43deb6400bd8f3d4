// The emulation of CUDA C++ itself, and index arithmetic on more elements than a test can hold.

#include <gtest/gtest.h>

#include "core/device.h"
#include "core/error.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/strided.h"

namespace plait::kernels::cuda {
namespace {

TEST(Divisor, AgreesWithDivisionUpToTheLargestIndex) {
  Digest state = 1;
  for (int round = 0; round < 20000; ++round) {
    const auto any = [&] {
      state = mix(state, 1);
      const auto bits = static_cast<int64_t>(state % 4 == 0 ? INT64_MAX : state >> 1);
      return bits >> (state >> 8) % 63;
    };
    const int64_t by = std::max<int64_t>(any(), 1), number = any();
    const auto [quotient, remainder] = Divisor(by).divide(number);
    ASSERT_EQ(std::pair(quotient, remainder), std::pair(number / by, number % by))
        << number << " / " << by;
  }
}

TEST(Strided, ReachesPast32Bits) {
  const int64_t rows = 3'000'017, width = 5'000'011, row = rows - 2, column = width - 3;
  const View dense = View::dense(nullptr, DType::kFloat32, {rows, width});
  const View turned{nullptr, DType::kInt16, {rows, width}, {-1, rows}};
  EXPECT_EQ(Strided<2>(Walk{&dense, &turned}).offsets(row * width + column),
            (std::array{4 * (row * width + column), 2 * (column * rows - row)}));
}

__global__ void rotate(bool waits, int* out) {
  __shared__ int values[kBlockSize];
  values[threadIdx.x] = static_cast<int>(threadIdx.x + 1000 * blockIdx.x);
  if (waits) __syncthreads();
  out[blockIdx.x * kBlockSize + threadIdx.x] = values[(threadIdx.x + 1) % kBlockSize];
}

TEST(Emulation, AMissingBarrierGivesAWrongAnswer) {
  Stream stream(open_cuda(0));
  std::vector<int> out(2 * kBlockSize), expected(out.size());
  for (int i = 0; i < std::ssize(out); ++i)
    expected[i] = (i + 1) % kBlockSize + 1000 * (i / kBlockSize);
  for (bool waits : {false, true}) {
    launch(stream, Grid::of_blocks(2), rotate, waits, out.data());
    stream.synchronize();
    EXPECT_EQ(out == expected, waits);
  }
}

TEST(Emulation, RefusesALaunchPastTheLimits) {
  Stream stream(open_cuda(0));
  for (const Grid& grid : {Grid{1, 1025}, Grid{1, {32, 33}}, Grid{{1, 65536}, 1}, Grid{1, 0}}) {
    EXPECT_THROW(launch(stream, grid, rotate, true, nullptr), Error);
  }
}

}  // namespace
}  // namespace plait::kernels::cuda
