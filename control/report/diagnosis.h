#pragma once

#include "control/coordinator/rank_table.h"

namespace plait {

/// A fault that no rank announces, and that shows only in the state of the whole job. In a
/// `launched` job the end of a process is given a moment to show, as its status says more.
std::optional<Fault> find_fault(const RankTable& table, bool launched, Clock::time_point now);

/// The ranks that `rank` waits for, directly or through others, and that do not wait themselves.
std::vector<int> ranks_holding_up(const RankTable& table, int rank);

}  // namespace plait
