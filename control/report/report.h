#pragma once

// The text of a job's reports, warnings and status.

#include "control/coordinator/rank_table.h"

namespace plait {

inline constexpr int kMostReportLines = 40;

/// The cause, then what each rank was doing, then one traceback.
JobResult result_of(const Fault& fault, const RankTable& table);

/// Says whom `rank` has been waiting for, and where they are.
std::string slow_rank_warning(int rank, const RankTable& table);

/// One row for each rank.
std::string status_table(const RankTable& table);

/// What a rank says when it has lost its coordinator and knows only its own state.
std::string lone_report(const std::string& cause, int rank, const wire::Heartbeat& heartbeat);

}  // namespace plait
