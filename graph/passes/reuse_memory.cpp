#include "graph/packing/blocks.h"
#include "graph/passes/passes.h"

namespace plait::graph {

void place_in_chunk(plan::Fragment& fragment, bool reuse) {
  const std::vector<Block> blocks = blocks_in_chunk(fragment);
  const std::vector<int64_t> offsets = reuse ? pack(lifetimes_of(blocks)) : std::vector<int64_t>();
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int64_t offset = reuse ? offsets[i] : fragment.chunk_bytes;
    fragment.buffers[blocks[i].owner].offset = offset;
    fragment.chunk_bytes = std::max(fragment.chunk_bytes, offset + blocks[i].lifetime.size);
  }
}

}  // namespace plait::graph
