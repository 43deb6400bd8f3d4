#include "graph/runtime/gpu_schedule.h"

#include <cstdlib>
#include <map>

#include "graph/runtime/sections.h"

namespace plait::graph {
namespace {

using Kind = plan::Step::Kind;
using plan::Role;

/// Launching a graph costs about as much as launching two kernels.
constexpr size_t kShortestSegment = 3;

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr || std::string_view(value) != "0";
}

bool stays_put(const plan::Fragment& fragment, int buffer) {
  const Role role = fragment.buffers[fragment.block_of(buffer)].role;
  return role != Role::kInput && role != Role::kOutput;
}

/// Whether `holds(buffer)` for each buffer that the step reads or writes.
template <class Holds>
bool all_buffers(const plan::Step& step, Holds holds) {
  const auto fits = [&](const plan::Operand& operand) {
    return operand.buffer == plan::kNoBuffer || holds(operand.buffer);
  };
  return std::ranges::all_of(step.reads, fits) && std::ranges::all_of(step.writes, fits);
}

bool repeats_exactly(const plan::Fragment& fragment, const plan::Step& step) {
  return step.kind != Kind::kTransfer &&
         std::ranges::none_of(step.scalars, [](Scalar scalar) { return scalar.slot() >= 0; }) &&
         all_buffers(step, [&](int buffer) {
           return fragment.buffers[buffer].meta.device() == DeviceType::kCuda &&
                  stays_put(fragment, buffer);
         });
}

bool may_share_memory(const plan::Fragment& fragment, const plan::Operand& a,
                      const plan::Operand& b) {
  if (a.buffer == plan::kNoBuffer || b.buffer == plan::kNoBuffer) return false;
  const plan::Buffer& x = fragment.buffers[fragment.block_of(a.buffer)];
  const plan::Buffer& y = fragment.buffers[fragment.block_of(b.buffer)];
  const auto is_users = [](Role role) { return role == Role::kInput || role == Role::kVariable; };
  if (x.role != Role::kChunk || y.role != Role::kChunk) {
    return &x == &y || (is_users(x.role) && is_users(y.role));
  }
  return x.offset < y.offset + y.nbytes && y.offset < x.offset + x.nbytes;
}

bool depends_on(const plan::Fragment& fragment, const plan::Step& later,
                const plan::Step& earlier) {
  const auto meet = [&](const auto& some, const auto& others) {
    for (const plan::Operand& one : some) {
      for (const plan::Operand& other : others) {
        if (may_share_memory(fragment, one, other)) return true;
      }
    }
    return false;
  };
  return meet(later.reads, earlier.writes) || meet(later.writes, earlier.reads) ||
         meet(later.writes, earlier.writes);
}

bool can_be_async(Worker& worker, const plan::Step& step) {
  if (step.kind != Kind::kTransfer || step.reduction != Reduction::kSum) return false;
  const auto& [source, target] = step.moves[0];
  return source.device() == DeviceType::kCuda && target.device() == DeviceType::kCuda &&
         worker.decisions().route(source, target)->has_messages();
}

}  // namespace

bool GpuSchedule::is_for(const plan::Fragment& fragment) {
  return std::ranges::any_of(fragment.steps, [](const plan::Step& step) {
    return step.kind != Kind::kTransfer && step.writes[0].meta().device() == DeviceType::kCuda;
  });
}

GpuSchedule::GpuSchedule(Worker& worker, const plan::Fragment& fragment)
    : worker_(worker), segments_(fragment.steps.size()), needed_at_(fragment.steps.size()) {
  const std::vector<plan::Step>& steps = fragment.steps;
  std::vector<bool> is_boundary(steps.size() + 1);
  std::vector<size_t> section_ends;
  for (const Section& section : sections_of(fragment)) {
    is_boundary[section.end] = true;
    section_ends.resize(section.end, section.end);
  }
  const bool overlaps = is_switched_on("PLAIT_CUDA_OVERLAP");
  for (size_t index = 0; overlaps && index < steps.size(); ++index) {
    if (!can_be_async(worker, steps[index])) continue;
    const size_t end = section_ends[index];
    size_t later = index + 1;
    while (later < end && !depends_on(fragment, steps[later], steps[index])) ++later;
    if (later == index + 1) continue;
    needed_at_[index] = later;
    is_boundary[later] = true;
  }

  if (!is_switched_on("PLAIT_CUDA_GRAPHS")) return;
  for (int buffer = 0; buffer < std::ssize(fragment.buffers); ++buffer) {
    if (stays_put(fragment, buffer)) fixed_buffers_.push_back(buffer);
  }
  for (size_t first = 0, end = 0; first < steps.size(); first = std::max(end, first + 1)) {
    end = first;
    while ((end == first || !is_boundary[end]) && repeats_exactly(fragment, steps[end])) ++end;
    if (end - first >= kShortestSegment) segments_[first].end = end;
  }
}

void GpuSchedule::run(size_t first, size_t end, std::span<std::byte* const> addresses,
                      const Launch& launch) {
  Stream& stream = worker_.stream(DeviceType::kCuda);
  Digest digest = 1;
  for (int buffer : fixed_buffers_) {
    digest = mix(digest, reinterpret_cast<uintptr_t>(addresses[buffer]));
  }
  // By the step that needs them. Of two for one step, the later transfer stands for both.
  std::map<size_t, Event> awaited;
  const auto join = [&](size_t step) {
    for (; !awaited.empty() && awaited.begin()->first <= step; awaited.erase(awaited.begin())) {
      stream.wait(awaited.begin()->second);
    }
  };
  try {
    for (size_t step = first; step < end; step = std::max(segments_[step].end, step + 1)) {
      join(step);
      if (segments_[step].end > 0) {
        run_segment(step, mix(digest, stream.scratch().epoch()), launch);
      } else if (needed_at_[step] > 0) {
        Event done = launch(step, true);
        awaited[needed_at_[step]] = std::move(done);
      } else {
        launch(step, false);
      }
    }
  } catch (...) {
    join(end);
    throw;
  }
  join(end);
}

/// It is captured on its second run, when the libraries have made their plans and handles.
void GpuSchedule::run_segment(size_t first, Digest addresses, const Launch& launch) {
  Stream& stream = worker_.stream(DeviceType::kCuda);
  Segment& segment = segments_[first];
  const auto launch_all = [&] {
    for (size_t step = first; step < segment.end; ++step) launch(step, false);
    stream.native();  // This starts any launch that was held back, which a capture must include.
  };
  // Another thread waits in the middle of a copy, whose scratch memory a replay might write.
  if (stream.scratch().held() > 0) return launch_all();
  if (std::exchange(segment.seen, addresses) != addresses) {
    segment.graph.reset();
  } else if (!segment.graph && segment.can_be_captured) {
    segment.graph = stream.device()->capture(stream.native(), launch_all);
    segment.can_be_captured = segment.graph != nullptr;
  }
  segment.graph ? segment.graph->launch(stream.native()) : launch_all();
}

}  // namespace plait::graph
