#include "graph/passes/memory.h"

#include "boxing/route.h"
#include "graph/passes/passes.h"
#include "ops/registry.h"

namespace plait::graph {
namespace {

using Kind = plan::Step::Kind;

bool is_whole(const plan::Fragment& fragment, const plan::Access& operand) {
  return operand.buffer != plan::kNoBuffer && operand.offset == 0 &&
         operand.view().is_contiguous() &&
         operand.view().nbytes() == fragment.buffers[operand.buffer].nbytes;
}

/// Whether `written` starts at step `index`, and can have the memory of `read`, which dies there.
bool can_take_over(const plan::Fragment& fragment, int index, const plan::Access& read,
                   const plan::Access& written) {
  if (!is_whole(fragment, read) || !is_whole(fragment, written)) return false;
  const plan::Buffer &old = fragment.buffers[read.buffer], &next = fragment.buffers[written.buffer];
  if (old.meta.device() != next.meta.device()) return false;
  const auto differs = [&](const plan::Access& other) {
    return other.buffer == read.buffer &&
           (other.offset != 0 || !same_elements(other.view(), written.view()));
  };
  return (old.role == plan::Role::kChunk || old.role == plan::Role::kAccumulator) &&
         next.role == plan::Role::kChunk && old.first < index && old.end == index + 1 &&
         next.first == index && std::ranges::none_of(fragment.steps[index].reads, differs);
}

}  // namespace

void work_in_place(plan::Fragment& fragment) {
  for (int index = 0; index < std::ssize(fragment.steps); ++index) {
    const plan::StepView step = fragment.steps[index];
    const auto take_over = [&](const plan::Access& read, const plan::Access& written) {
      if (!can_take_over(fragment, index, read, written)) return false;
      fragment.hand_over(read.buffer, written.buffer);
      return true;
    };
    if (step.call.kind == Kind::kTransfer) {
      for (size_t i = 0; i < step.call.moves.size(); ++i) {
        const auto& [source, target] = step.call.moves[i];
        if (boxing::can_run_in_place(source.layout(), target))
          take_over(step.reads[i], step.writes[i]);
      }
    } else if (step.call.kind == Kind::kCopy ||
               (step.call.kind == Kind::kKernel && ops::find(step.call.op).map != nullptr)) {
      for (const plan::Access read : step.reads) {
        if (take_over(read, step.writes[0])) break;
      }
    }
  }
}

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

void place_in_chunk(plan::Fragment& fragment, bool reuse, PackingOrder& order) {
  const std::vector<Block> blocks = blocks_in_chunk(fragment);
  const std::vector<int64_t> offsets =
      reuse ? pack_like(order, lifetimes_of(blocks)) : std::vector<int64_t>();
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int64_t offset = reuse ? offsets[i] : fragment.chunk_bytes;
    fragment.buffers[blocks[i].owner].offset = offset;
    fragment.chunk_bytes = std::max(fragment.chunk_bytes, offset + blocks[i].lifetime.size);
  }
}

}  // namespace plait::graph
