#pragma once

#include "plan/fragment.h"

namespace plait::graph {

/// Where one rank's bytes go.
struct MemoryReport {
  struct Part {
    int64_t nbytes = 0;
    int blocks = 0;
  };
  /// The unreused memory is that of accumulators, inputs and outputs.
  Part chunk, unreused, variables;
  /// The most bytes of the chunk that are live at once.
  int64_t lower_bound = 0;

  int64_t total() const { return chunk.nbytes + unreused.nbytes + variables.nbytes; }
};

MemoryReport report_memory(const plan::Fragment& fragment);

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
