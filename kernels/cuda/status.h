#pragma once

#include <cuda_runtime_api.h>

#include "core/stream.h"

namespace plait::kernels::cuda {

inline cudaStream_t native(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.native());
}

/// Throws an Error that names what was being done, unless `status` is cudaSuccess.
void check(cudaError_t status, const char* doing);

}  // namespace plait::kernels::cuda
