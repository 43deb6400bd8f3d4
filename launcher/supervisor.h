#pragma once

#include <sys/types.h>

#include "control/env/job.h"
#include "launcher/options.h"

namespace plait::launcher {

/// The PLAIT_* variables as ranks will read them, so that a bad one is refused once for the job.
JobConfig settings_of_ranks();

/// Runs this machine's part of a job from its start until nothing is left of it, and returns its
/// exit status. It is the `work` of `run_with_watchdog`.
int supervise(const LaunchOptions& options, pid_t watchdog);

}  // namespace plait::launcher
