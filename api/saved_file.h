#pragma once

// Reads the runtime state dict in a file of `flow.save`.

#include "graph/runtime/load.h"

namespace plait {

struct SavedPlan {
  plan::Plan plan;
  /// What was saved with this plan. It takes its other variables from the plans before it.
  graph::Sources sources;
};

/// A ValueError, with the reason, unless the file holds one graph and is whole.
std::vector<SavedPlan> read_saved_plans(Worker& worker, const std::string& file);

}  // namespace plait
