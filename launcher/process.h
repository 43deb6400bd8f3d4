#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "control/system.h"

namespace plait::launcher {

/// Starts a program as the leader of a new process group, with `variables` added to the environment
/// and the descriptors as its streams. It is killed if the calling thread ends. Throws if it cannot
/// be run.
pid_t spawn(const std::vector<std::string>& command,
            const std::map<std::string, std::string>& variables, int out, int err, int in = 0);

/// The reading and the writing end.
std::pair<Descriptor, Descriptor> open_pipe();

/// The path of this program.
std::string own_program();

/// Kills and reaps every process below this one, which must be a subreaper. It spares those in this
/// one's own session, such as a `tee` that the shell left to it; if it leads that session, only
/// those in its own group.
void kill_descendants();

}  // namespace plait::launcher
