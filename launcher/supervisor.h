#pragma once

#include <sys/types.h>

#include "control/job.h"
#include "launcher/options.h"

namespace plait::launcher {

/// The PLAIT_* variables as ranks will read them, so that a bad one is refused once for the job.
JobConfig settings_of_ranks();

/// Runs this machine's part of a job from its start until nothing is left of it, and returns its
/// exit status. It is the `work` of `run_guarded`.
int supervise(const LaunchOptions& options, pid_t guard);

}  // namespace plait::launcher
