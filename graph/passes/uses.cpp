#include "graph/passes/uses.h"

namespace plait::graph {

Uses::Uses(const Tape& tape) : by_buffer_(tape.buffers.size()), predecessors_(tape.entries.size()) {
  std::vector<int> last_writer(tape.buffers.size(), -1);
  for (int entry = 0; entry < std::ssize(tape.entries); ++entry) {
    std::vector<int>& earlier = predecessors_[entry];
    tape.entries[entry].for_each_operand([&](const plan::Operand& operand, bool writes) {
      std::vector<Use>& uses = by_buffer_[operand.buffer];
      for (auto use = uses.rbegin(); writes && use != uses.rend() && !use->writes; ++use) {
        if (use->entry != entry) earlier.push_back(use->entry);
      }
      int& writer = last_writer[operand.buffer];
      if (writer >= 0 && writer != entry) earlier.push_back(writer);
      if (writes) writer = entry;
      uses.push_back({entry, writes});
    });
  }
}

}  // namespace plait::graph
