#pragma once

#include <string_view>

#include "kernels/function_traits.h"
#include "kernels/numbers.h"

namespace plait::kernels {

/// One function of functions-inl.h.
struct MapKernel {
  /// The type that it computes values of `dtype` in, or a TypeError if it has none.
  DType computes_in(DType dtype) const {
    if (dtype == DType::kBool && domain.logical) return dtype;
    if (!(is_floating(dtype) ? domain.floating : domain.integer)) {
      fail<TypeError>("{}: not implemented for {}", name, dtype);
    }
    return compute_type(dtype);
  }

  std::string_view name;
  int position = 0;  ///< In the list of functions.
  Domain domain;
  int input_count = 0;
  bool is_predicate = false;
};

/// The function that joins two values of a reduction.
const MapKernel& joining_function(Reduction reduction);

}  // namespace plait::kernels
