#include "kernels/numbers.h"

#include <array>

namespace plait::kernels {

uint64_t repeated_bits(Scalar value, DType dtype) {
  uint64_t bits = 0;
  with_stored_type(dtype, [&]<class S>() {
    std::array<S, sizeof(bits) / sizeof(S)> elements;
    elements.fill(value.is_floating() ? cast<S>(value.as_double()) : cast<S>(value.as_int()));
    bits = std::bit_cast<uint64_t>(elements);
  });
  return bits;
}

}  // namespace plait::kernels
