#pragma once

#include <functional>

#include "graph/runtime/bound_plan.h"
#include "graph/runtime/chunk.h"
#include "graph/runtime/gpu_schedule.h"
#include "graph/runtime/sections.h"
#include "worker/worker.h"

namespace plait::graph {

/// Runs a plan. Its first run allocates its chunk, and the later ones only their outputs.
class Executor {
 public:
  /// Executors that are given one `chunk` take turns in it.
  Executor(Worker& worker, BoundPlan bound, std::shared_ptr<Chunk> chunk = nullptr);

  const BoundPlan& bound() const { return bound_; }
  const plan::Plan& plan() const { return *bound_.plan; }
  const plan::Fragment& fragment() const { return fragment_; }
  /// Whether these have the metas that it was compiled for.
  bool accepts(std::span<const Tensor> inputs) const;
  /// False once a tensor that the graph uses has been given other memory or another layout.
  bool is_current(bool trains) const;

  /// Sees the outputs so far, and says whether the update of that number is to run.
  using MayUpdate = std::function<bool(int update, const std::vector<Tensor>& outputs)>;
  /// `numbers` fill the run-time slots.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, std::span<const Scalar> numbers = {},
                          const MayUpdate& may_update = {});

 private:
  /// What is looked up for a step before the first run.
  struct Prepared {
    const Op* op = nullptr;
    std::vector<RoutePtr> routes;
  };

  void prepare_steps();
  void locate_chunk();
  TensorId identify_run(const std::vector<Tensor>& inputs, std::span<const Scalar> numbers);
  void fill_slots(std::span<const Scalar> numbers);
  void locate(const std::vector<plan::Operand>& operands, std::vector<View>& views) const;
  void run_steps(size_t first, size_t end, TensorId run);
  /// An asynchronous transfer goes to the side stream, and gives its end.
  Event run_step(size_t index, TensorId run, bool is_async);

  Worker& worker_;
  BoundPlan bound_;
  const plan::Fragment& fragment_;
  /// One for each of their buffers.
  std::vector<Variable> variables_;
  /// Of the buffers that lie in the chunk, in the part that their device has of it.
  std::vector<int64_t> offsets_;
  Chunk::Share chunk_;
  /// Where the chunk was when the addresses were worked out.
  std::optional<ByDevice<std::byte*>> chunk_data_;
  std::vector<std::byte*> addresses_;
  std::vector<Section> sections_;
  std::vector<Prepared> prepared_;
  std::vector<Scalar> slots_;
  /// Those of the step that is running. They are kept so that no step allocates.
  std::vector<View> reads_, writes_;
  std::vector<Scalar> scalars_;
  /// Null if no step is for a GPU.
  std::unique_ptr<GpuSchedule> gpu_schedule_;
};

}  // namespace plait::graph
