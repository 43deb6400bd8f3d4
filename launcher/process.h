#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

namespace plait::launcher {

/// Starts a program as the leader of a new session, with `variables` added to the environment and
/// its output sent to the two descriptors. It is killed if the calling thread ends. Throws if it
/// cannot be run.
pid_t spawn(const std::vector<std::string>& command,
            const std::map<std::string, std::string>& variables, int out, int err);

/// Kills and reaps every process below this one, which must be a subreaper. It spares those in this
/// one's own session, such as a `tee` that the shell left to it.
void kill_descendants();

}  // namespace plait::launcher
