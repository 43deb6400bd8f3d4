#pragma once

#include "kernels/cuda/elements.h"
#include "kernels/cuda/strided.h"

namespace plait::kernels::cuda {

/// The most bytes, up to a pack's, in which the first `views` of a walk over elements of `size`
/// bytes can be moved.
inline int widest_word(const Walk& walk, int views, int size) {
  int64_t word = kPackBytes;
  for (int view = 0; view < views; ++view) {
    if (walk.steps()[view] != size) return size;
    while (word > size && !has_aligned_rows(walk, view, word)) word /= 2;
  }
  while (walk.axes[0].size * size % word != 0) word /= 2;
  return static_cast<int>(word);
}

/// Calls `body.operator()<Word>()` with a type of that many `bytes`.
template <class Body>
__device__ void with_word(int bytes, const Body& body) {
  if (bytes == 16) return body.template operator()<uint4>();
  if (bytes == 8) return body.template operator()<uint64_t>();
  if (bytes == 4) return body.template operator()<uint32_t>();
  if (bytes == 2) return body.template operator()<uint16_t>();
  body.template operator()<uint8_t>();
}

}  // namespace plait::kernels::cuda
