#include "graph/packing/blocks.h"

namespace plait::graph {

std::vector<Block> blocks_in_chunk(const plan::Fragment& fragment) {
  std::vector<Block> blocks;
  std::vector<int> place(fragment.buffers.size(), -1);
  for (int index = 0; index < std::ssize(fragment.buffers); ++index) {
    const int owner = fragment.block_of(index);
    const plan::Buffer& first = fragment.buffers[owner];
    if (first.role != plan::Role::kChunk || !first.is_used() || first.nbytes == 0) continue;
    if (place[owner] < 0) {
      place[owner] = static_cast<int>(blocks.size());
      blocks.push_back({owner, {first.first, first.end, first.aligned_bytes()}});
    }
    Block& block = blocks[place[owner]];
    block.lifetime.end = std::max<int64_t>(block.lifetime.end, fragment.buffers[index].end);
    ++block.tensors;
  }
  return blocks;
}

std::vector<Lifetime> lifetimes_of(std::span<const Block> blocks) {
  std::vector<Lifetime> lifetimes;
  lifetimes.reserve(blocks.size());
  for (const Block& block : blocks) lifetimes.push_back(block.lifetime);
  return lifetimes;
}

}  // namespace plait::graph
