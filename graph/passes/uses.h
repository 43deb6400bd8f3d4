#pragma once

#include "graph/trace/tape.h"

namespace plait::graph {

/// Who writes and who reads each buffer of a tape. A pass over it works from this, and makes it
/// again after it has changed the entries. It takes a buffer as a whole, whatever part a view
/// covers.
class Uses {
 public:
  struct Use {
    int entry;
    bool writes;
  };

  explicit Uses(const Tape& tape);

  /// In the order of the tape. An entry's reads come before its writes.
  std::span<const Use> of(int buffer) const { return by_buffer_[buffer]; }
  /// The entries that `entry` may not move ahead of: the latest writer of each of its buffers, and
  /// for one that it writes, also the readers since then.
  std::span<const int> predecessors(int entry) const { return predecessors_[entry]; }

 private:
  std::vector<std::vector<Use>> by_buffer_;
  std::vector<std::vector<int>> predecessors_;
};

}  // namespace plait::graph
