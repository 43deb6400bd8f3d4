#pragma once

// Explicit moves between layouts, and between local and global tensors.

#include "worker/tensor/tensor.h"

namespace plait {

struct ToGlobalOptions {
  /// The SBPs in which the gradient goes back; by default, those in which it arrives.
  std::optional<Layout> grad_layout;
  /// Gives new memory even if nothing changes.
  bool copy = false;
};

/// The same logical value in another layout.
Tensor to_global(const Tensor& tensor, const Layout& layout, const ToGlobalOptions& options = {});

/// The same value on another type of device; `tensor` itself if it is there.
Tensor to_device(const Tensor& tensor, DeviceType device);

/// This rank's region, on the same memory. Outside the placement every size is zero.
Tensor to_local(const Tensor& tensor);

/// The logical value, on every rank of the job. It may share the tensor's memory. That of a tensor
/// on the GPUs of only some ranks is on the CPU.
Tensor whole_value(const Tensor& tensor);

/// A global tensor with the given meta and id, on the memory of this rank's dense region. Ranks
/// outside the placement pass anything. Nothing is sent and nothing is checked.
Tensor from_region(Worker& worker, const Tensor& region, const Meta& meta, TensorId id);

/// Lets the gradient of `global` go to `region`, the local tensor that it was made from.
void track_from_region(const Tensor& global, const Tensor& region);

/// A local tensor in which to put the block for `load_region`: the region's own memory where that
/// may be written, so that a load needs no second copy.
Tensor block_to_load(const Tensor& target);

/// Fills `target` from this rank's block of a whole value, with no message and no gradient.
void load_region(const Tensor& target, const Tensor& block);

}  // namespace plait
