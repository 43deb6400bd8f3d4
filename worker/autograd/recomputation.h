#pragma once

// Activation checkpointing, outside graphs.
//
// The first run of a function makes the autograd nodes, and at its end drops what they saved. When
// a backward pass reaches any of those nodes, the function runs again, and what the second run
// saves is handed, in order, to the nodes of the first. That moment does not depend on what a node
// saved, so all ranks run the function, and its collectives, at the same point.
//
// The second run gets the random draws of the first. It finds the tensors that the first wrote to
// as they were before that, and its own writes to them are undone, so state changes once.

#include <functional>
#include <unordered_set>

#include "kernels/random.h"
#include "worker/tensor/snapshot.h"
#include "worker/thread_state.h"

namespace plait {

/// What a node keeps of a tensor for its gradient.
class SavedTensor {
 public:
  SavedTensor() = default;
  /// `value` is an alias or a copy, with no autograd state. `user` must last.
  SavedTensor(Tensor value, std::string_view user);

  explicit operator bool() const { return own_.value || shared_; }
  /// An Error if it has been written to since it was saved.
  const Tensor& get() const;

 private:
  friend class FunctionRun;
  friend class Recomputation;
  struct Slot {
    Tensor value;
    uint64_t version = 0;
    std::string_view user;
  };

  Slot own_;
  /// In a checkpointed function, the Recomputation empties and fills this one.
  std::shared_ptr<Slot> shared_;
};

/// One call of a checkpointed function. Its nodes own it.
class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  /// Runs the function for the second time, on stand-ins for its inputs.
  using Again = std::function<void(const std::vector<Tensor>&)>;

  Recomputation(Worker& worker, Again again) : worker_(worker), again_(std::move(again)) {}

  /// Calls `function`, which reads `inputs`, for the first time.
  void run_first(std::span<const Tensor> inputs, const std::function<void()>& function);
  /// Once `fill` has been called, the saved tensors stay for as long as any such lease does.
  std::shared_ptr<void> hold();
  /// Gives the nodes their saved tensors, if they lack them.
  void fill();

  /// That of the checkpointed function which called this one, and which keeps its inputs.
  const std::shared_ptr<Recomputation>& outer() const { return outer_; }
  /// The object of the embedding language that it owns, for that language's collector.
  void* python_object = nullptr;

 private:
  friend class FunctionRun;
  struct Input {
    SavedTensor value;
    bool requires_grad, is_leaf;
  };
  struct Save {
    std::weak_ptr<SavedTensor::Slot> slot;
    Meta meta;
  };
  struct Read {
    std::weak_ptr<Storage> storage;
    uint64_t version;
    Meta meta;
  };

  std::vector<Tensor> stand_ins() const;
  void check_reads() const;
  void run_second(const std::vector<Tensor>& inputs, Snapshot& present);
  void empty();

  Worker& worker_;
  Again again_;
  std::shared_ptr<Recomputation> outer_;
  AutocastState autocast_ = this_thread.autocast;
  std::vector<Input> inputs_;
  std::vector<Save> saves_;
  std::vector<kernels::Draw> draws_;
  /// The other tensors from before the first run that it read, and those that it wrote to.
  std::unordered_map<const Storage*, Read> reads_;
  Snapshot written_{worker_, false};
  std::weak_ptr<void> lease_;
  bool has_finished_ = false, is_filled_ = true;
};

/// A run of a checkpointed function, which the rest of the worker tells what the function does.
class FunctionRun {
 public:
  FunctionRun(const FunctionRun&) = delete;
  FunctionRun& operator=(const FunctionRun&) = delete;

  /// The innermost on this thread, or null. A graph's trace is no part of one.
  static FunctionRun* current();

  /// What a node that is made now belongs to; null in a second run.
  std::shared_ptr<Recomputation> owner_of_nodes() const;
  void note_allocation(const Storage* storage);
  void note_read(const Tensor& tensor);
  /// Comes before the write.
  void note_write(const Tensor& tensor);
  /// The result of `fresh`, or in a second run what that was in the first.
  kernels::Draw draw(const std::function<kernels::Draw()>& fresh);

 private:
  friend class Recomputation;
  friend class SavedTensor;

  FunctionRun(Recomputation& call, Snapshot& written, bool is_second);
  void save(SavedTensor& saved);

  Recomputation& call_;
  Snapshot& written_;
  const bool is_second_;
  /// A second run is no part of the run during which it happens.
  FunctionRun* const outer_;
  std::unordered_set<const Storage*> allocated_;
  size_t saves_ = 0, draws_ = 0;
  Scoped<FunctionRun*> innermost_;
};

}  // namespace plait
