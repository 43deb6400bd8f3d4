#include "control/beacon.h"

#include <unistd.h>

#include <fstream>
#include <sstream>

#include "core/error.h"

namespace plait {
namespace {

std::string name_prefix() { return text("plait job of user {} at ", getuid()); }

}  // namespace

Descriptor advertise(const JobAddress& job) {
  Descriptor beacon(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const AbstractName name(text("{}{} {}", name_prefix(), job.host, job.port));
  // A job that cannot be listed runs just as well.
  if (bind(beacon.get(), name.address(), name.size) < 0) return {};
  return beacon;
}

std::vector<JobAddress> running_jobs() {
  const std::string prefix = "@" + name_prefix();
  std::vector<JobAddress> jobs;
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const size_t at = line.find(prefix);
    if (at == std::string::npos) continue;
    JobAddress job;
    if (std::istringstream(line.substr(at + prefix.size())) >> job.host >> job.port) {
      jobs.push_back(job);
    }
  }
  return jobs;
}

}  // namespace plait
