#pragma once

#include <gtest/gtest.h>

#include "support/job.h"
#include "transport/transport.h"

namespace plait {

inline constexpr MessageTag kTag{1, 2};

/// MPI alone if mpirun started this program, and otherwise the rest. `kAuto` stands for two
/// machines, so that a rank has links of both kinds.
std::vector<TransportKind> transports_to_test();
std::string name_transport(const testing::TestParamInfo<TransportKind>& info);

/// `run_job_clients`. Under mpirun, the ranks are dealt out over the processes, and each gets the
/// result.
std::optional<JobResult> run_ranks(int world_size, TransportKind transport,
                                   const std::function<void(const JobConfig&)>& body);

}  // namespace plait
