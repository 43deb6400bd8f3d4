#pragma once

#include "core/stream.h"
#include "core/view.h"
#include "kernels/random.h"

namespace plait::kernels {

struct AttentionOptions {
  double scale;
  /// Query t, counted in the whole tensor, sees keys 0 to t.
  bool causal;
  /// The weights [..., t, s] lose the elements that `dropout` would drop for this draw.
  double dropout;
  Draw draw;
  /// Where the queries lie in the whole q, over its axes [..., t].
  Window queries;
};

/// out[..., t, e] = softmax(scale * q[..., t, d] k[..., s, d]^T) v[..., s, e], without holding the
/// weights of all queries at once. The leading axes are equal. `log_sum` [..., t] is a statistic:
/// the log-sum-exp of each query's scores. For tensor cores, a GPU rounds the weights to the dtype.
void attention(Stream& stream, const View& q, const View& k, const View& v,
               const AttentionOptions& options, const View& out, const View& log_sum);

void attention_grad(Stream& stream, const View& dout, const View& q, const View& k, const View& v,
                    const View& out, const View& log_sum, const AttentionOptions& options,
                    const View& dq, const View& dk, const View& dv);

}  // namespace plait::kernels
