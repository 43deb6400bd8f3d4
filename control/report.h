#pragma once

// The words in which a job explains itself.

#include "control/roster.h"

namespace plait {

inline constexpr int kMostReportLines = 40;

/// The cause, then what each rank was doing, then one traceback.
Verdict judge(const Fault& fault, const Roster& roster);

/// Says whom `rank` has been waiting for, and where they are.
std::string slow_rank_warning(int rank, const Roster& roster);

/// One row for each rank.
std::string status_table(const Roster& roster);

/// What a rank says when it has lost its coordinator and knows only its own state.
std::string lone_report(const std::string& cause, int rank, const wire::Pulse& pulse);

}  // namespace plait
