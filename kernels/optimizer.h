#pragma once

// One-pass updates, in place. All views have one shape and one floating dtype, and any strides.

#include <optional>

#include "core/stream.h"
#include "core/view.h"

namespace plait::kernels {

struct AdamOptions {
  double lr, beta1, beta2, epsilon, weight_decay;
  int64_t step;    ///< From 1.
  bool decoupled;  ///< AdamW decays the parameter; Adam adds the decay to the gradient.
};
void adam(Stream& stream, const AdamOptions& options, const View& grad, const View& parameter,
          const View& average, const View& square_average);

struct SgdOptions {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
  bool first_step;  ///< The velocity is not read; it starts as the gradient.
};
void sgd(Stream& stream, const SgdOptions& options, const View& grad, const View& parameter,
         const std::optional<View>& velocity);

/// The sum of the squares of `x`, into one element of `statistics_type`.
void square_sum(Stream& stream, const View& x, const View& out);

}  // namespace plait::kernels
