#pragma once

// Reductions that are made of other kernels, and so are written once for all devices.

#include "core/stream.h"
#include "core/view.h"

namespace plait::kernels {

/// The most elements that a kernel widens at a time.
inline constexpr int64_t kMostWidened = 1 << 21;

/// `reduce` as a number of calls with at most `kMostWidened` elements each. A device computes whole
/// numbers in int64, and its working memory for narrow ones could be several times their size.
void reduce_in_blocks(Stream& stream, Reduction reduction, const View& x, const View& out);

/// For a region `x` of a tensor, the row-major index within the tensor's `axes` of the region's
/// first maximum (kMax) or minimum (kMin). Where that value is neither `best` nor NaN, it is the
/// count of such indices. `axes` is one axis or all, and `best` and `out` have size 1 along them.
void first_extreme(Stream& stream, Reduction reduction, const View& x, const Window& window,
                   const Dims& axes, const View& best, const View& out);

}  // namespace plait::kernels
