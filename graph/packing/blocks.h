#pragma once

#include "graph/packing/packing.h"
#include "plan/fragment.h"

namespace plait::graph {

/// Memory of the chunk that one tensor holds, and then those that are computed in its place.
struct Block {
  int owner;
  Lifetime lifetime;
  int tensors = 0;
};

std::vector<Block> blocks_in_chunk(const plan::Fragment& fragment);
std::vector<Lifetime> lifetimes_of(std::span<const Block> blocks);

}  // namespace plait::graph
