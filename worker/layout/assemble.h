#pragma once

// Global tensors from local ones: from each rank's piece, or from a whole value. All ranks of the
// job make these calls, those outside the placement too.

#include "core/error.h"
#include "worker/tensor/tensor.h"

namespace plait {

/// Another rank could not make its part of the call, and has called `refuse_...` in its place.
struct Refusal : Error {
  using Error::Error;
};

struct AssembleOptions {
  /// Whether all ranks compare their pieces first. If not, a split is taken to be even.
  bool check_meta = true;
  /// Whether the result gets memory of its own.
  bool copy = false;
};

/// Joins the ranks' pieces, on their own memory where it can. Replicas get new memory, with the
/// data of the first rank along the broadcast axis; no piece is written to.
/// Ranks outside the placement pass any tensor or a null one, and are told the shape and dtype.
Tensor local_to_global(Worker& worker, const Tensor& piece, const Layout& layout,
                       const AssembleOptions& options = {});

/// A copy of `whole`, which must be the same on all ranks of the placement; they check that.
Tensor from_whole(const Tensor& whole, const Layout& layout);

/// These take the place of `local_to_global` and of `from_whole` on a rank whose arguments are bad,
/// so that the others throw a Refusal and are not left waiting. False if none waits for this rank.
bool refuse_piece(Worker& worker);
bool refuse_whole(Worker& worker, const Placement& placement);

/// A copy of the `whole` of the placement's first rank. It does not require grad.
Tensor distribute(const Tensor& whole, const Layout& layout);

}  // namespace plait
