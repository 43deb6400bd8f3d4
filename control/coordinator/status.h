#pragma once

// What `plait status` asks of running jobs.

#include <string>
#include <vector>

namespace plait {

/// Where a coordinator listens.
struct JobAddress {
  std::string host;
  int port = 0;
};

/// The jobs of this user whose coordinators run on this machine, as their discovery sockets show.
std::vector<JobAddress> running_jobs();

/// A table of what each rank of a running job is doing. Throws if there is no such job.
std::string job_status(const JobAddress& job);

}  // namespace plait
