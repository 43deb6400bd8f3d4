#pragma once

// Reads the runtime state dict in a file of `flow.save`.

#include "api/training_state.h"
#include "graph/runtime/load.h"

namespace plait {

struct SavedPlan {
  plan::Plan plan;
  /// What was saved with this plan. It takes its other variables from the plans before it.
  graph::Sources sources;
};

struct SavedFile {
  std::vector<SavedPlan> plans;
  TrainingState training;
};

/// A ValueError, with the reason, unless the file holds one graph and is whole.
SavedFile read_saved_file(Worker& worker, const std::string& file);

}  // namespace plait
