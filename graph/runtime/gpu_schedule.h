#pragma once

#include <functional>

#include "core/device.h"
#include "plan/fragment.h"
#include "worker/worker.h"

namespace plait::graph {

/// How the steps of a fragment are given to a GPU.
///
/// A segment of kernels whose launches are the same on every run is replayed as one CUDA graph. The
/// other steps are launched one by one between the segments: those that touch an input or an
/// output, which move, those with a run-time number, such as a learning rate or a random offset,
/// and transfers. A transfer overlaps the kernels after it, up to the first that needs its memory.
class GpuSchedule {
 public:
  /// Launches one step. An asynchronous transfer goes to the side stream, and gives its end.
  using Launch = std::function<Event(size_t step, bool is_async)>;

  /// Whether any of the fragment's kernels writes to this rank's GPU.
  static bool is_for(const plan::Fragment& fragment);

  GpuSchedule(Worker& worker, const plan::Fragment& fragment);

  /// Runs the steps of one section. `addresses` are those of the fragment's buffers.
  void run(size_t first, size_t end, std::span<std::byte* const> addresses, const Launch& launch);

 private:
  struct Segment {
    size_t end = 0;
    /// A digest of the addresses of its last run.
    Digest seen = 0;
    std::unique_ptr<DeviceGraph> graph;
    bool can_be_captured = true;
  };

  void run_segment(size_t first, Digest addresses, const Launch& launch);

  Worker& worker_;
  std::vector<int> fixed_buffers_;
  /// By their first steps.
  std::vector<Segment> segments_;
  /// For an asynchronous transfer, the step that has to wait for it; otherwise zero.
  std::vector<size_t> needed_at_;
};

}  // namespace plait::graph
