#include "kernels/cpu/scratch.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "core/error.h"

namespace plait::kernels {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kMostKeptBytes = int64_t{32} << 20;

struct Block {
  std::byte* data = nullptr;
  int64_t capacity = 0;
};

/// A thread's idle blocks, smallest first. An unused slot has no capacity.
struct IdleBlocks {
  ~IdleBlocks() {
    for (Block& block : blocks) std::free(std::exchange(block, {}).data);
  }
  void sort() { std::ranges::sort(blocks, {}, &Block::capacity); }

  std::array<Block, 16> blocks;
};

thread_local IdleBlocks idle;

}  // namespace

void ScratchBytes::acquire(int64_t size) {
  for (Block& block : idle.blocks) {
    if (block.capacity < size) continue;
    data_ = block.data;
    capacity_ = block.capacity;
    block = {};
    return idle.sort();
  }
  capacity_ = (size + kPage - 1) / kPage * kPage;
  data_ = static_cast<std::byte*>(std::aligned_alloc(64, capacity_));
  if (data_ == nullptr) fail("a kernel could not allocate {} bytes of working memory", size);
}

void ScratchBytes::release() {
  if (capacity_ > kMostKeptBytes) return std::free(data_);
  std::free(std::exchange(idle.blocks.front(), {data_, capacity_}).data);
  idle.sort();
  // The largest blocks stay, since they can serve any request.
  int64_t kept = 0;
  for (auto block = idle.blocks.rbegin(); block != idle.blocks.rend(); ++block) {
    kept += block->capacity;
    if (kept > kMostKeptBytes) std::free(std::exchange(*block, {}).data);
  }
}

}  // namespace plait::kernels
