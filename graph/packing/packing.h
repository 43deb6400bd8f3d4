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

/// How urgent each buffer was in a packing, above 0. Other sizes with the same lifetimes often fit
/// so too.
using PackingOrder = std::vector<double>;

/// As `pack` with no time, unless one pass in `order` meets the lower bound, so it is never worse.
/// Afterwards `order` is that of the result.
std::vector<int64_t> pack_like(PackingOrder& order, std::span<const Lifetime> buffers);

/// The most bytes that are live at once, which no packing can beat.
int64_t lower_bound(std::span<const Lifetime> buffers);

}  // namespace plait::graph
