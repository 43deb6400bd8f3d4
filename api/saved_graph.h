#pragma once

#include <string>

#include "graph/runtime/executor.h"

namespace plait {

/// The plans and weights that Python's `flow.save(graph.runtime_state_dict(), file)` wrote.
class SavedGraph {
 public:
  /// All the ranks of the graph load together, each its own file. A ValueError gives the reason
  /// why it is damaged or does not fit the job.
  SavedGraph(Worker& worker, const std::string& file);

  /// For each plan, the metas of its inputs.
  std::vector<std::vector<Meta>> inputs() const;

  /// Runs the plan that takes inputs like these. Inputs and outputs are the tensors among the
  /// arguments and the results of `build`, in order.
  std::vector<Tensor> operator()(const std::vector<Tensor>& tensors);

 private:
  std::vector<std::unique_ptr<graph::Executor>> executors_;
};

}  // namespace plait
