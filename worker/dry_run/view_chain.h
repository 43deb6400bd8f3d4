#pragma once

// How a global tensor's region lies in its storage, in a form that holds for every rank. Only a dry
// run keeps it: there one process stands for each rank in turn.

#include "worker/dispatch/op.h"

namespace plait {

/// The last of the steps that lead from a dense region to a view of it.
struct ViewChain {
  ~ViewChain();

  /// Null if the region of `from` is the dense one.
  std::shared_ptr<const ViewChain> earlier;
  Meta from, to;
  /// A view op. With none, the region of `to` is a block of that of `from`.
  const Op* op;
  Attrs attrs;
  /// Whether any of the steps takes a block. Only then do regions of one size start apart.
  bool takes_block;
};
using ViewChainPtr = std::shared_ptr<const ViewChain>;

ViewChainPtr viewed(const Tensor& base, const Op& op, const Attrs& attrs, const Meta& result);
ViewChainPtr block_of(const Tensor& source, const Meta& result);

/// A region without its address, and the bytes from the start of its storage to its first element.
struct Location {
  View view;
  int64_t offset = 0;
};
Location locate(const ViewChainPtr& view_chain, const Meta& meta, int rank);

/// The bytes that `rank` has of the storage under a global tensor.
int64_t storage_bytes(const Tensor& tensor, int rank);

}  // namespace plait
