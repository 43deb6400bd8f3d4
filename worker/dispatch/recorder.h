#pragma once

// All the work on tensor memory goes through a kernel call or one of the three functions here.
// While a graph is traced it is recorded and not done; everything above it runs as it always does.

#include <functional>

#include "worker/dispatch/decision.h"
#include "worker/tensor/generator.h"

namespace plait {

/// A tensor on its way to another layout.
struct TensorMove {
  const boxing::Route* route;
  Tensor source, target;
  /// The source's. A receiver from outside its placement gets the value part filled in.
  TensorId id;
};

/// Copies `part`, which lies in the memory of `source`, to this rank's region of `target`.
void copy_region(const Tensor& source, const View& part, const Tensor& target);
void zero_region(const Tensor& target);
/// Moves of one kind within one group, as one transfer.
void transfer(std::span<TensorMove> moves, const char* op, Reduction reduction = Reduction::kSum);

/// An Error, with the user's line, if a graph is being traced.
void check_not_tracing(const char* op);

/// A call of a primitive or of a custom op, with its inputs as they were before any boxing.
struct RecordedCall {
  const char* name;
  /// A primitive has the first two, and a custom op the third.
  const Op* op = nullptr;
  const Attrs* attrs = nullptr;
  const Factors* factors = nullptr;
  std::span<const Tensor> inputs;
  std::span<const Scalar> scalars;
};

/// A trace changes the tensors that it uses until it ends, so another thread has to wait for it.
void wait_for_other_traces(const Tensor& tensor);

/// Every rank is told of every piece of work on a global tensor, whether it takes part or not.
class Recorder {
 public:
  virtual ~Recorder() = default;

  virtual Worker& worker() const = 0;
  /// Tells this trace from all others; never zero.
  virtual uint32_t trace() const = 0;
  /// Addresses with no memory behind them.
  virtual std::shared_ptr<Storage> allocate(const Meta& meta, const View& region) = 0;
  /// A tensor from before the trace is about to be used.
  virtual void lift(const Tensor& tensor) = 0;
  /// Whether the trace has used this tensor from before it, or its memory.
  virtual bool uses(const Tensor& tensor) const = 0;
  /// Around each call that is no view. They may give it other scalars, and other results.
  virtual std::span<const Scalar> begin_call(const char* name, std::span<const Scalar> scalars) = 0;
  virtual void end_call(const RecordedCall& call, std::span<Tensor> results) = 0;
  /// The seed and offset that the generator will give when the graph runs.
  virtual std::array<Scalar, 2> draw(const Generator& generator, bool is_global) = 0;

  virtual void kernel(const Decision& decision, std::span<const Tensor> inputs,
                      std::span<const Tensor> outputs, std::span<const Scalar> scalars) = 0;
  virtual void copy(const Tensor& source, const View& part, const Tensor& target) = 0;
  virtual void zero(const Tensor& target) = 0;
  virtual void transfer(std::span<const TensorMove> moves, const char* op, Reduction reduction) = 0;

 protected:
  /// Records this thread's work. Another thread calls `wait`, which returns once that has ended.
  void begin_recording(std::function<void()> wait);
  void end_recording();
};

}  // namespace plait
