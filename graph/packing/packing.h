#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace plait::graph {

/// A buffer that is live at the steps from `first` up to, but not including, `end`.
struct Lifetime {
  int64_t first, end, size;
};

/// An offset for each buffer, such that no two that are live together overlap, with the highest end
/// as low as it can find. Offsets are sums of sizes, so aligned sizes give aligned offsets. Without
/// `seconds` it takes a fixed count of steps, and always gives the same result.
std::vector<int64_t> pack(std::span<const Lifetime> buffers, std::optional<double> seconds = {});

/// The most bytes that are live at once, which no packing can beat.
int64_t lower_bound(std::span<const Lifetime> buffers);

}  // namespace plait::graph
