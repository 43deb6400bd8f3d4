#include "graph/report/report.h"

#include <functional>
#include <map>

#include "core/error.h"
#include "graph/packing/blocks.h"

namespace plait::graph {
namespace {

using plan::Buffer;
using plan::Role;
using Lines = std::vector<std::string>;

/// Accumulators, inputs and outputs.
bool is_unreused(const Buffer& buffer) {
  return buffer.role != Role::kChunk && buffer.role != Role::kVariable;
}
bool is_variable(const Buffer& buffer) { return buffer.role == Role::kVariable; }

template <class Filter>
std::vector<const Buffer*> largest_first(const plan::Fragment& fragment, Filter is_wanted) {
  std::vector<const Buffer*> buffers;
  for (const Buffer& buffer : fragment.buffers) {
    if (buffer.nbytes > 0 && std::invoke(is_wanted, buffer)) buffers.push_back(&buffer);
  }
  std::ranges::stable_sort(buffers, std::greater(), &Buffer::nbytes);
  return buffers;
}

std::string describe(const plan::Fragment& fragment, const Buffer& buffer) {
  return text("{}  {}  {}  {}", buffer.name, spell_bytes(buffer.nbytes), fragment.shape_of(buffer),
              buffer.meta.dtype());
}

/// A plan for a GPU may keep a few tensors on the host.
DeviceType device_of(const plan::Fragment& fragment) {
  const auto is_on_gpu = [](const Buffer& one) { return one.meta.device() == DeviceType::kCuda; };
  return std::ranges::any_of(fragment.buffers, is_on_gpu) ? DeviceType::kCuda : DeviceType::kCpu;
}

/// The first step at which the most bytes of the chunk are live.
int64_t step_of_peak(const std::vector<Block>& blocks) {
  std::map<int64_t, int64_t> changes;
  for (const Block& block : blocks) {
    changes[block.lifetime.first] += block.lifetime.size;
    changes[block.lifetime.end] -= block.lifetime.size;
  }
  int64_t live = 0, most = 0, peak = 0;
  for (const auto& [step, change] : changes) {
    live += change;
    if (live > most) std::tie(most, peak) = std::pair(live, step);
  }
  return peak;
}

void add_peak(Lines& lines, const plan::Fragment& fragment, bool with_tensors) {
  const Peak peak = find_peak(fragment);
  lines.push_back(text("live at the peak, at order {}:", peak.step));
  for (const auto& [module, nbytes, buffers] : peak.shares) {
    lines.push_back(text("  {}  {} in {} tensors", module, spell_bytes(nbytes), buffers.size()));
    if (!with_tensors) continue;
    for (const Buffer* one : buffers)
      lines.push_back(text("    {}  {}", describe(fragment, *one), one->site));
  }
}

void add_checkpoints(Lines& lines, const plan::Fragment& fragment) {
  for (const auto& [module, kept] : fragment.checkpoints) {
    lines.push_back(text("checkpoint {} keeps {} tensors for backward", module, kept.size()));
    for (int index : kept) {
      const Buffer& buffer = fragment.buffers[index];
      lines.push_back(text("  {}  {}  {}  {}", buffer.name, buffer.meta.shape(),
                           buffer.meta.dtype(), buffer.meta.layout()));
    }
  }
}

void add_blocks(Lines& lines, const plan::Fragment& fragment, std::vector<Block> blocks) {
  std::ranges::stable_sort(blocks, std::greater(),
                           [](const Block& one) { return one.lifetime.size; });
  lines.emplace_back("blocks of the chunk, largest first:");
  for (const Block& block : blocks) {
    const Buffer& owner = fragment.buffers[block.owner];
    lines.push_back(text("  {}  {} tensors  at offset {}  from {}",
                         spell_bytes(block.lifetime.size), block.tensors, owner.offset,
                         owner.name));
  }
}

void add_tensors(Lines& lines, const plan::Fragment& fragment) {
  std::vector<const Buffer*> tensors = largest_first(
      fragment, [](const Buffer& one) { return one.role == Role::kChunk && one.is_used(); });
  std::ranges::stable_sort(tensors, {}, &Buffer::first);
  lines.emplace_back("tensors of the chunk, in execution order:");
  for (const Buffer* one : tensors) {
    const std::string life = one->in_place_of != plan::kNoBuffer
                                 ? "inplaced"
                                 : text("allocated {}, freed {}", one->first, one->end - 1);
    lines.push_back(text("  order {}  {}  duration {}  {}", one->first, describe(fragment, *one),
                         one->end - one->first, life));
  }
  lines.emplace_back("unreused buffers, largest first:");
  for (const Buffer* one : largest_first(fragment, is_unreused))
    lines.push_back("  " + describe(fragment, *one));
  lines.emplace_back("variables, largest first:");
  for (const Buffer* one : largest_first(fragment, is_variable))
    lines.push_back("  " + describe(fragment, *one));
}

}  // namespace

std::string spell_bytes(int64_t nbytes) {
  if (nbytes < 1 << 10) return text("{} B", nbytes);
  if (nbytes < 1 << 20) return text("{:.2f} KiB", nbytes / 0x1p10);
  if (nbytes < 1 << 30) return text("{:.2f} MiB", nbytes / 0x1p20);
  return nbytes < int64_t{1} << 40 ? text("{:.2f} GiB", nbytes / 0x1p30)
                                   : text("{:.2f} TiB", nbytes / 0x1p40);
}

plan::Footprint footprint_of(const plan::Fragment& fragment) {
  plan::Footprint own{.rank = fragment.rank,
                      .chunk = fragment.chunk_bytes,
                      .lower_bound = lower_bound(lifetimes_of(blocks_in_chunk(fragment)))};
  for (const Buffer& buffer : fragment.buffers) {
    if (is_unreused(buffer)) own.unreused += buffer.nbytes;
    if (is_variable(buffer)) own.variables += buffer.nbytes;
  }
  return own;
}

Peak find_peak(const plan::Fragment& fragment) {
  Peak peak{.step = step_of_peak(blocks_in_chunk(fragment))};
  const auto is_live = [&](const Buffer& one) {
    // Of two tensors in one block at that step, the earlier one stands for it.
    const bool is_later = one.in_place_of != plan::kNoBuffer && one.first == peak.step;
    const int index = static_cast<int>(&one - fragment.buffers.data());
    return one.first <= peak.step && peak.step < one.end && !is_later &&
           fragment.buffers[fragment.block_of(index)].role == Role::kChunk;
  };
  std::map<std::string, Peak::Share> by_module;
  for (const Buffer* buffer : largest_first(fragment, is_live)) {
    const std::string module = *buffer->module == '\0' ? "(build)" : buffer->module;
    Peak::Share& share = by_module.try_emplace(module, Peak::Share{module}).first->second;
    share.nbytes += buffer->nbytes;
    share.buffers.push_back(buffer);
  }
  for (auto& [module, share] : by_module) peak.shares.push_back(std::move(share));
  std::ranges::stable_sort(peak.shares, std::greater(), &Peak::Share::nbytes);
  return peak;
}

Lines memory_log(const plan::Fragment& fragment, const std::string& graph, int level) {
  const plan::Footprint own = footprint_of(fragment);
  const std::vector<Block> blocks = blocks_in_chunk(fragment);
  const auto part = [](const char* name, int64_t nbytes, size_t count) {
    return text("  {:<9} {:>11} in {} blocks", name, spell_bytes(nbytes), count);
  };
  Lines lines{
      text("graph {} on rank {}, device {}: total memory {}", graph, fragment.rank,
           name_of(device_of(fragment)), spell_bytes(own.chunk + own.unreused + own.variables)),
      part("chunk", own.chunk, blocks.size()) +
          text(", lower bound {}", spell_bytes(own.lower_bound)),
      part("unreused", own.unreused, largest_first(fragment, is_unreused).size()),
      part("variables", own.variables, largest_first(fragment, is_variable).size())};
  add_checkpoints(lines, fragment);
  if (!blocks.empty()) add_peak(lines, fragment, level >= 2);
  if (level >= 2) add_blocks(lines, fragment, blocks);
  if (level >= 3) add_tensors(lines, fragment);
  return lines;
}

std::string largest_buffers(const plan::Fragment& fragment) {
  std::string list;
  int count = 0;
  for (const Buffer* buffer : largest_first(fragment, &Buffer::is_used)) {
    if (++count > 3) break;
    list += text("{}{} ({}, {}, at {})", count > 1 ? ", " : "", buffer->name,
                 spell_bytes(buffer->nbytes), fragment.shape_of(*buffer), buffer->site);
  }
  return list;
}

}  // namespace plait::graph
