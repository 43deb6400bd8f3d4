#pragma once

#include "graph/trace/capture.h"
#include "plan/plan.h"
#include "worker/dispatch/op.h"

namespace plait::graph {

/// A plan with what it runs on, from a compile or from a load.
struct BoundPlan {
  std::shared_ptr<plan::Plan> plan;
  /// In the plan's order. One is null if it was not given, and lies in the buffer of one that was.
  std::vector<Tensor> variables;
  /// By their numbers, the worker's own first.
  std::vector<Generator> generators;
  std::vector<Assumption> assumptions;
};

/// A tensor that a trace may have used.
struct Named {
  std::string name;
  Tensor tensor;
  /// See plan::Variable.
  std::optional<double> start;
};

/// Completes a compiled fragment, with all its ranks. What was captured gets a name of its own.
BoundPlan bind_trace(const Capture& capture, plan::Fragment fragment, std::span<const Named> names);

inline Attrs attrs_of(const KernelSetup& setup) { return {setup.axes, setup.ints, setup.dtype}; }

}  // namespace plait::graph
