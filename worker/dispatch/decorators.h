#pragma once

// The concerns that wrap a call on global tensors. Each keeps its state in a guard, so an exception
// unwinds it.

#include "worker/tensor/tensor.h"
#include "worker/thread_state.h"

namespace plait {

/// A call as the user sees it.
struct LogicalOp {
  Worker& worker;
  const char* name;
  /// Covers all that the inputs' ids and the scalars do not.
  TensorId seed;
  std::span<const Tensor> inputs;
  std::span<const Scalar> scalars;
};

TensorId derive_id(const LogicalOp& op);

/// Calls `bare(id)`, which gives its results that id. Only the outermost call has one; a nested
/// call gets zero.
template <class Bare>
auto with_global_id(const LogicalOp& op, Bare&& bare) {
  return bare(this_thread.depth == 0 ? derive_id(op) : TensorId{});
}

/// Calls `bare()`, which may box; the calls that it makes in turn may not.
template <class Bare>
auto with_no_recursive_boxing(const char* name, Bare&& bare) {
  const Scoped outermost(this_thread.outermost_op,
                         this_thread.depth == 0 ? name : this_thread.outermost_op);
  const Scoped depth(this_thread.depth, this_thread.depth + 1);
  return bare();
}

/// A RecursiveBoxingError if `op` is running inside another op.
void check_may_box(const char* op, const Meta& source, const Layout& target);

/// Remembers the inputs of a call as they were, since it may write to them.
class MetaCheck {
 public:
  explicit MetaCheck(const LogicalOp& op);
  void finish(std::span<const Tensor> results) const;

 private:
  const LogicalOp& op_;
  std::array<TensorId, 4> inputs_{};
};

/// Calls `bare()`, and records its results with the user's line for a later report. With
/// PLAIT_DEBUG it also compares them with those of the other ranks.
template <class Bare>
Tensors with_meta_check(const LogicalOp& op, Bare&& bare) {
  if (this_thread.depth > 0) return bare();
  const MetaCheck check(op);
  Tensors results = bare();
  check.finish(results);
  return results;
}

template <class Bare>
Tensors with_decorators(const LogicalOp& op, Bare&& bare) {
  return with_meta_check(op, [&] {
    return with_global_id(op, [&](TensorId id) {
      return with_no_recursive_boxing(op.name, [&]() -> Tensors { return bare(id); });
    });
  });
}

/// The id of one of a call's results.
constexpr TensorId result_id(TensorId call, size_t index) {
  return index == 0 || call == TensorId{} ? call : TensorId{mix(call.structure, index), call.value};
}

}  // namespace plait
