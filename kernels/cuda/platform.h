#pragma once

// What the kernels use of CUDA C++. The tests also compile them for the host, against an emulation.

#ifdef PLAIT_CUDA_ON_HOST
#include "cuda/doubles/device_code.h"
#else
#include <cuda_runtime.h>
#ifdef __CUDACC__

namespace plait::kernels::cuda {

/// Fills any GPU many times over. A kernel loops over the work that is left.
inline constexpr int64_t kMaxBlocks = 1 << 16;

template <class... Parameters>
cudaError_t start_kernel(cudaStream_t stream, dim3 grid, dim3 block, void (*kernel)(Parameters...),
                         const Parameters&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, addresses, 0, stream);
}

}  // namespace plait::kernels::cuda

#define PLAIT_UNROLL _Pragma("unroll")
#define PLAIT_NO_UNROLL _Pragma("unroll 1")
#endif
#endif
