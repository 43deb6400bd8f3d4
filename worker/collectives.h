#pragma once

// Communication of local tensors. The shape and dtype of each message are checked on arrival.

#include "worker/tensor.h"

namespace plait {

/// Sums each tensor over all ranks, in place, as one transfer.
void all_reduce(std::span<const Tensor> tensors);
/// The same while this rank carries on. The tensors are not to be touched before the event.
Event start_all_reduce(std::span<const Tensor> tensors);

struct Parcel {
  int peer;
  Tensor tensor;
};

struct Collective {
  const char* name;
  /// The kind and the logical size that a trace shows.
  const char* kind;
  int64_t nbytes;
  std::vector<Parcel> sends, receives;
  /// Whether the receives, all into one tensor, are added to it in order.
  bool is_summed = false;
  /// The rank that all must name alike, if there is one.
  int root = -1;
};
/// A pattern of messages that all ranks take part in.
void run_collective(Worker& worker, const Collective& collective);

/// `with_meta` sends the shape and dtype ahead. `op` is the call that both ranks are in.
void send(const Tensor& tensor, int peer, bool with_meta, const char* op);
/// `out` may be null if the shape and dtype come with it.
Tensor receive(Worker& worker, int peer, const Tensor& out, bool with_meta, const char* op);

/// Returns when all ranks have finished their work so far.
void barrier(Worker& worker);

}  // namespace plait
