#pragma once

#include "core/view.h"

namespace plait::kernels {

/// `reduce` for a caller that is already on the stream.
void reduce_now(Reduction reduction, const View& x, const View& out);

}  // namespace plait::kernels
