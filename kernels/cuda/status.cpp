#include "kernels/cuda/status.h"

#include "core/error.h"

namespace plait::kernels::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a library would take this error for its own
  fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

}  // namespace plait::kernels::cuda
