#pragma once

#include <optional>

#include "core/stream.h"
#include "core/view.h"

namespace plait::kernels {

/// out[..., m, n] = sum over k of a[..., m, k] * b[..., k, n], with the leading axes broadcast.
/// Any dtype but bool. For 16-bit floats, here and in `dot`, `out` may also be float32.
void matmul(Stream& stream, const View& a, const View& b, const View& out);

/// out[M, N] = sum over K of a[M, K] * b[K, N], plus bias[N]. M, K and N each stand for any number
/// of axes, and K for `summed_axes` of them. An operand whose axes fold into a matrix or its
/// transpose is not copied. Any dtype but bool.
void dot(Stream& stream, const View& a, const View& b, int summed_axes,
         const std::optional<View>& bias, const View& out);

}  // namespace plait::kernels
