#pragma once

// How the processes of one user find a coordinator on their own machine. A file would outlive a
// coordinator that was killed, so the mark is an abstract socket, where the kernel says who calls.

#include <optional>

#include "control/status.h"
#include "control/system.h"

namespace plait {

/// What a beacon tells its own user.
struct Invitation {
  int port = 0;
  std::string token;
  /// The coordinator made the token up. Otherwise it is only for `plait status`.
  bool is_for_ranks = false;
};

/// `running_jobs` lists the jobs that have a beacon of this name.
std::string beacon_name(const JobAddress& job);
/// For a job that has a name in place of a port.
std::string beacon_name(const std::string& job_name);

/// A listening socket, or none if the name is taken.
Descriptor light_beacon(const std::string& name);
/// Answers one caller, if there is one.
void answer_caller(const Descriptor& beacon, const Invitation& invitation);

/// Nothing if this user has no such beacon. The port is zero if it is slow to answer.
std::optional<Invitation> ask_beacon(const std::string& name);

}  // namespace plait
