#pragma once

#include <string_view>

#include "kernels/cpu/simd.h"

namespace plait::kernels {

/// One function of functions-inl.h, compiled for the CPU.
struct MapKernel {
  /// The loop for values of one compute type, or null if the function has none.
  MapRow row(DType type) const;

  std::string_view name;
  int position = 0;  ///< In the list of functions.
  int input_count = 0;
  bool is_predicate = false;
  MapRow floats = nullptr, doubles = nullptr, integers = nullptr, bools = nullptr;
};

/// The function that joins two values of a reduction.
const MapKernel& joining_function(Reduction reduction);

}  // namespace plait::kernels
