#pragma once

#include "boxing/route.h"

namespace plait::boxing {

/// The ranks that serve each other in a move, by their coordinates in the two placements.
struct Scope {
  const Meta &source, &target;
  std::vector<Dims> senders, receivers;
};

/// The outermost axis that cuts into `count` fairly even pieces, as it gives the longest runs of
/// memory.
int axis_to_cut(const Dims& size, int64_t count);

inline constexpr int64_t kMostSmallBytes = 1 << 20;
/// Up to this many peers, a message to each is quicker than more rounds.
inline constexpr int kFewPeers = 8;
/// Up to this many addends, one rank or machine may as well take them all in.
inline constexpr int kFewAddends = 3;

/// Whether a move among that many ranks is bound by latency and not by bandwidth.
bool is_small(const Meta& source, const Meta& target, int64_t ranks);

/// A schedule in which each byte enters a machine once. `first` is its first round, for tags.
/// There is none if the scope has no elements to move. `rank` must be in the scope.
std::optional<Schedule> relay(const Scope& scope, int rank, const Machines& machines, Round first);

}  // namespace plait::boxing
