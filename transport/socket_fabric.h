#pragma once

#include "control/rank/job_client.h"
#include "transport/fabric.h"

namespace plait {

/// Links that start as a socket on which both ends prove the job's key. Between two ranks of one
/// machine it then hands over shared memory; otherwise it is TCP, and carries the bytes itself.
std::unique_ptr<Fabric> make_socket_fabric(JobClient& job_client);

}  // namespace plait
