#pragma once

#include "core/error.h"
#include "kernels/index.h"

namespace plait::kernels {

inline constexpr int64_t kElsewhere = -1;

/// Where `index` points among the `size` positions at hand, or kElsewhere.
inline int64_t local_position(const IndexedAxis& along, int64_t size, int64_t index) {
  if (index >= along.whole || index < (along.from_end ? -along.whole : 0)) {
    fail<IndexError>("{}: index {} is out of bounds for dimension {} with size {}", along.op, index,
                     along.axis, along.whole);
  }
  const int64_t position = (index < 0 ? index + along.whole : index) - along.first;
  return position >= 0 && position < size ? position : kElsewhere;
}

}  // namespace plait::kernels
