#pragma once

// A kernel cannot throw. It notes bad input in its device's Fault, and whoever next waits for the
// device throws the error that the CPU would have.

#include "core/device.h"
#include "kernels/cuda/platform.h"

namespace plait::kernels::cuda {

/// Keeps an earlier fault. Threads that call it at once must give the same arguments.
__device__ inline void note_fault(volatile Fault* fault, const char* pattern, int64_t first = 0,
                                  int64_t second = 0) {
  if (fault->pattern != nullptr) return;
  fault->numbers[0] = first;
  fault->numbers[1] = second;
  __threadfence_system();
  fault->pattern = pattern;
}

}  // namespace plait::kernels::cuda
