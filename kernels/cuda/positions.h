#pragma once

#include <optional>

#include "kernels/cuda/scratch.h"
#include "kernels/positions.h"

namespace plait::kernels::cuda {

/// The position of a target that cross entropy ignores.
inline constexpr int64_t kIgnored = -2;

/// The local positions of all indices, densely. The first index that is out of bounds becomes the
/// device's fault, and each such index points kElsewhere.
class Positions {
 public:
  /// With a value that is `ignored`, the indices are the targets of a cross entropy.
  Positions(Stream& stream, const View& indices, const IndexedAxis& along, int64_t size,
            std::optional<int64_t> ignored = std::nullopt);

  const View& view() const { return view_; }
  const int64_t* data() const { return values_.data(); }
  /// On the device: not 0 if an index is out of bounds.
  const int* any_bad() const { return any_bad_.data(); }

 private:
  Scratch<int64_t> values_;
  Scratch<int> any_bad_;
  View view_;
};

}  // namespace plait::kernels::cuda
