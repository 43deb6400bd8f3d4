#pragma once

// ZeRO is one step before the trace: it makes broadcast parameters split(0). The optimizer's state
// and the gradients then follow them by the ordinary rules.

#include <optional>
#include <vector>

#include "worker/tensor/tensor.h"

namespace plait::graph {

/// For each of the global `parameters`, the mesh axis to split it over. One that is a view, or has
/// the memory of another of `held`, gets none: new memory would part it from the others. All the
/// ranks of `held` call this, and get the same answer.
std::vector<std::optional<int>> choose_zero_axes(std::span<const Tensor> parameters,
                                                 std::span<const Tensor> held);

/// Gives the parameter and its gradient new memory, split along that mesh axis.
void split_for_zero(const Tensor& parameter, int mesh_axis);

/// Below stage 3, a trace gathers each parameter once, and its forward passes see it whole.
class GatheredParameters {
 public:
  void gather(const Tensor& parameter, const Layout& whole);
  void show_wholes();
  /// Carries any write to a whole parameter back to its shard.
  void show_shards();

 private:
  struct Gathered {
    Tensor parameter, shard, whole;
    uint64_t version = 0;
  };
  std::vector<Gathered> parameters_;
};

}  // namespace plait::graph
