#pragma once

#include "plan/fragment.h"

namespace plait::graph {

/// Its `lower_bound` is the most bytes of the chunk that are live at once.
plan::Footprint footprint_of(const plan::Fragment& fragment);

/// The first step at which the most bytes of the chunk are live, and whose they are.
struct Peak {
  struct Share {
    std::string module;
    int64_t nbytes = 0;
    std::vector<const plan::Buffer*> buffers;
  };
  int64_t step = 0;
  /// Largest first.
  std::vector<Share> shares;
};

Peak find_peak(const plan::Fragment& fragment);

/// The lines of the memory log. Level 1 has the totals, the checkpoints and the peak by module, 2
/// adds the blocks and the tensors at the peak, and 3 adds every tensor.
std::vector<std::string> memory_log(const plan::Fragment& fragment, const std::string& graph,
                                    int level);

/// The names and sizes of the largest few buffers, on one line.
std::string largest_buffers(const plan::Fragment& fragment);

std::string spell_bytes(int64_t nbytes);

}  // namespace plait::graph
