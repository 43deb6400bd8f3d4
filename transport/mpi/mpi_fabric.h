#pragma once

#include "control/rank/job_client.h"
#include "transport/fabric.h"

namespace plait {

/// Links through the site's MPI. It loads the plug-in, and waits for the other processes to do so:
/// a rank that put that off until its first transfer might never get there.
std::unique_ptr<Fabric> make_mpi_fabric(JobClient& job_client);

}  // namespace plait
