#pragma once

#include "kernels/convolution.h"

namespace plait::kernels {

/// Which of the three tensors of a convolution is computed from the other two.
enum class Pass : uint8_t { kOutput, kInputGrad, kWeightGrad };

/// Dense tensors, none of them empty, or their gradients. Only the one that the pass computes is
/// written.
template <class T>
struct ConvolutionCall {
  Pass pass;
  Convolution convolution;
  Dims x_shape, weight_shape, y_shape;
  T *x, *weight, *y;
  const T* bias;  ///< May be null.
};

/// Runs a pass with oneDNN, unless oneDNN has no tuned code for it. Says whether it did.
bool convolve_directly(const ConvolutionCall<float>& call);

}  // namespace plait::kernels
