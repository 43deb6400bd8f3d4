#pragma once

// A gradient that arrives as a partial sum waits until `grad` is read. But the program may hold the
// gradient's tensor already, or a view of it, and would then see an old value. So the end of a
// backward pass reduces the gradients that any rank holds.

#include "worker/tensor/tensor.h"
#include "worker/thread_state.h"

namespace plait {

/// Lives as long as a backward pass on this thread.
class KeptGradients {
 public:
  KeptGradients();
  /// If the pass has failed, the ranks may be out of step. What has arrived for a kept gradient is
  /// then dropped, or it would outlive the zeroing of that gradient.
  ~KeptGradients();
  KeptGradients(const KeptGradients&) = delete;
  KeptGradients& operator=(const KeptGradients&) = delete;

  /// Says that `owner`, which had a gradient, now has a pending one too.
  static void note(const Tensor& owner);
  /// Ends the pass.
  void settle();

 private:
  std::vector<Tensor> owners_;
  Scoped<KeptGradients*> current_;
};

/// Finishes the pending reductions of those of these tensors' gradients that any rank holds.
void settle_kept_grads(std::span<const Tensor> owners);

}  // namespace plait
