#include "graph/packing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace plait::graph {
namespace {

void check(std::span<const Lifetime> buffers) {
  int64_t total = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto [first, end, size] = buffers[i];
    if (end < first) {
      fail<ValueError>("pack: buffer {} ends at step {}, before its first step {}", i, end, first);
    }
    if (size < 0) fail<ValueError>("pack: buffer {} has the negative size {}", i, size);
    if (__builtin_add_overflow(total, size, &total)) {
      fail<ValueError>("pack: the sizes up to buffer {} overflow a 64-bit integer", i);
    }
  }
}

}  // namespace

std::vector<int64_t> pack(std::span<const Lifetime> buffers, std::optional<double> seconds) {
  check(buffers);
  if (seconds && !(std::isfinite(*seconds) && *seconds >= 0)) {
    fail<ValueError>("pack: seconds must be finite and not negative, got {}", *seconds);
  }
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](size_t i) { return buffers[i].size; });
  std::vector<int64_t> offsets(buffers.size());
  std::vector<size_t> placed;  // by offset
  for (const size_t i : order) {
    const auto [first, end, size] = buffers[i];
    if (first == end || size == 0) continue;
    for (const size_t j : placed) {
      if (buffers[j].end <= first || end <= buffers[j].first) continue;
      if (offsets[i] + size <= offsets[j]) break;
      offsets[i] = std::max(offsets[i], offsets[j] + buffers[j].size);
    }
    placed.insert(
        std::ranges::upper_bound(placed, offsets[i], {}, [&](size_t j) { return offsets[j]; }), i);
  }
  return offsets;
}

int64_t lower_bound(std::span<const Lifetime> buffers) {
  check(buffers);
  std::vector<std::pair<int64_t, int64_t>> changes;
  for (const auto& [first, end, size] : buffers) {
    changes.emplace_back(first, size);
    changes.emplace_back(end, -size);
  }
  std::ranges::sort(changes);  // At one step, frees come first.
  int64_t live = 0, peak = 0;
  for (const auto& [step, change] : changes) peak = std::max(peak, live += change);
  return peak;
}

}  // namespace plait::graph
