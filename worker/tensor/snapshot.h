#pragma once

#include <unordered_map>

#include "worker/tensor/tensor.h"

namespace plait {

/// Some tensors as they were before they were written to. It keeps none of them alive, and never
/// communicates: each rank copies its own memory.
class Snapshot {
 public:
  /// Without `keeps_edges` it holds no part of the autograd graph, and a tensor that required grad
  /// is restored with the edge that it has by then.
  Snapshot(Worker& worker, bool keeps_edges) : worker_(worker), keeps_edges_(keeps_edges) {}

  /// Takes the present state of `tensor` and of all its storage, unless it has an earlier one.
  void add(const Tensor& tensor);
  /// Takes the present state of everything that `other` covers.
  void add_all_of(const Snapshot& other);
  /// Also puts back the counts of writes, so that nothing can tell that there were any.
  void restore() const;

  bool covers(const Storage* storage) const { return memories_.contains(storage); }
  /// A tensor like `tensor`, on the copy of its storage. Null if there is none.
  Tensor earlier_value(const Tensor& tensor) const;

 private:
  struct Memory {
    std::weak_ptr<Storage> storage;
    uint64_t version;
    DeviceType device;
    /// Of bytes. A dry run makes none.
    Tensor copy;
  };
  struct Writes {
    std::weak_ptr<History> history;
    History value;
  };
  struct Tracking {
    std::weak_ptr<TensorState> tensor;
    bool requires_grad;
    Edge edge;
  };

  void add_memory(const std::shared_ptr<Storage>& storage, DeviceType device);
  void add_writes(const std::shared_ptr<History>& history);
  void add_tracking(const Tensor& tensor);

  Worker& worker_;
  bool keeps_edges_;
  // A weak pointer keeps its key from being the address of anything else.
  std::unordered_map<const Storage*, Memory> memories_;
  std::unordered_map<const History*, Writes> writes_;
  std::unordered_map<const TensorState*, Tracking> trackings_;
};

}  // namespace plait
