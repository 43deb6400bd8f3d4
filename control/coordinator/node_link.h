#pragma once

#include "control/coordinator/coordinator.h"

namespace plait {

/// One run of all ranks of a job.
struct Attempt {
  std::string name;  ///< Its ranks show this, and those of other attempts cannot.
  int restarts = 0;  ///< How many attempts came before.
  int max_restarts = 0;
  std::string hash_seed;  ///< The user's PYTHONHASHSEED, of the first node that has one.
};

/// A launcher's line to the coordinator of a job on several machines. It has a thread of its own.
class NodeLink : public JobMonitor {
 public:
  /// With `leaves_news_to_node_0`, the callbacks get only what the coordinator cannot know.
  static std::unique_ptr<NodeLink> start(const JobConfig& config, int node_rank,
                                         const Attempt& proposed, Callbacks callbacks,
                                         bool leaves_news_to_node_0);

  /// What the nodes have agreed on, once all are there.
  virtual std::optional<Attempt> attempt() const = 0;
};

}  // namespace plait
