#pragma once

// Fused kernels over the last axis of a floating tensor. A statistic has the shape of the other
// axes and the dtype `statistics_type`.

#include "core/stream.h"
#include "core/view.h"
#include "kernels/index.h"

namespace plait::kernels {

/// The softmax, or its logarithm.
void softmax(Stream& stream, bool logarithm, const View& x, const View& out);
/// `y` is the result of `softmax`.
void softmax_grad(Stream& stream, bool logarithm, const View& dy, const View& y, const View& dx);

/// `weight` and `bias` are vectors. `rstd` is 1 / sqrt(variance + epsilon).
void layer_norm(Stream& stream, const View& x, const View& weight, const View& bias, double epsilon,
                const View& y, const View& mean, const View& rstd);
void layer_norm_grad(Stream& stream, const View& dy, const View& x, const View& weight,
                     const View& mean, const View& rstd, const View& dx, const View& dweight,
                     const View& dbias);

/// loss = log_sum - logits[target] for each row, or 0 if the target is `ignored` or lies in another
/// part of the `classes`. `log_sum`, the log-sum-exp of the whole row, and `loss` are statistics.
void cross_entropy(Stream& stream, const View& logits, const View& log_sum, const View& target,
                   const IndexedAxis& classes, int64_t ignored, const View& loss);
/// dlogits = dloss * (exp(logits - log_sum) - one_hot(target)), or 0 in a row that is `ignored`.
void cross_entropy_grad(Stream& stream, const View& dloss, const View& logits, const View& log_sum,
                        const View& target, const IndexedAxis& classes, int64_t ignored,
                        const View& dlogits);

}  // namespace plait::kernels
