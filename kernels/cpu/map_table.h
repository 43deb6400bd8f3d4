#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/map_kernel.h"

namespace plait::kernels {

/// A function compiled for the CPU.
struct CpuMapKernel : MapKernel {
  /// The loop for values of one compute type, or null if the function has none.
  MapRow row(DType type) const;

  MapRow floats = nullptr, doubles = nullptr, integers = nullptr, bools = nullptr;
};

/// Every function that `find_map` gives is one.
inline const CpuMapKernel& on_cpu(const MapKernel& function) {
  return static_cast<const CpuMapKernel&>(function);
}

}  // namespace plait::kernels
