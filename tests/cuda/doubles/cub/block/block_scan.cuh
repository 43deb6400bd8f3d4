#pragma once

// What kernels/cuda/ uses of CUB's scan within a block.

#include "cuda/doubles/device_code.h"

namespace cub {

enum BlockScanAlgorithm { BLOCK_SCAN_WARP_SCANS };

template <class T, int kThreads, BlockScanAlgorithm>
class BlockScan {
 public:
  struct TempStorage {
    T values[kThreads];
  };

  explicit BlockScan(TempStorage& storage) : values_(storage.values) {}

  /// As with CUB, the caller needs a barrier before it uses the storage again.
  template <class Join>
  void InclusiveScan(T input, T& output, Join join, T& total) {
    values_[threadIdx.x] = input;
    __syncthreads();
    for (int i = 1; threadIdx.x == 0 && i < kThreads; ++i)
      values_[i] = join(values_[i - 1], values_[i]);
    __syncthreads();
    output = values_[threadIdx.x];
    total = values_[kThreads - 1];
  }

 private:
  T* values_;
};

}  // namespace cub
