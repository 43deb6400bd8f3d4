#pragma once

#include <functional>

#include "graph/capture.h"
#include "plan/fragment.h"
#include "worker/worker.h"

namespace plait::graph {

/// Runs a fragment. It allocates its chunk once, and after that only the outputs of each run.
class Executor {
 public:
  Executor(Capture& capture, plan::Fragment fragment);

  const plan::Fragment& fragment() const { return fragment_; }
  /// False once a tensor that the graph uses has been given other memory or another layout.
  bool is_current() const;

  /// `numbers` fill the run-time slots. `may_update` sees the outputs, and says whether the steps
  /// that update the variables are to run.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, std::span<const Scalar> numbers,
                          const std::function<bool(const std::vector<Tensor>&)>& may_update);

 private:
  /// A step with all that can be looked up ahead of a run.
  struct Prepared {
    const Op* op = nullptr;
    Attrs attrs;
    std::vector<PlanPtr> plans;
    std::vector<View> reads, writes;
    std::vector<Scalar> scalars;
  };

  TensorId identify_run(const std::vector<Tensor>& inputs, std::span<const Scalar> numbers);
  void fill_slots(std::span<const Scalar> numbers);
  void run_steps(size_t first, size_t end, TensorId run);
  void run_step(const plan::Step& step, Prepared& prepared, TensorId run);

  Worker& worker_;
  plan::Fragment fragment_;
  std::vector<Variable> variables_;
  std::vector<Assumption> assumptions_;
  std::vector<Draw> draws_;
  std::vector<Tensor> own_memory_;
  std::vector<std::byte*> addresses_;
  std::vector<Prepared> prepared_;
  std::vector<Scalar> slots_;
  bool is_running_ = false;
};

}  // namespace plait::graph
