#pragma once

#include <sys/types.h>

#include "launcher/options.h"

namespace plait::launcher {

/// Runs a job from its start until nothing is left of it, and returns its exit status. It is the
/// `work` of `run_guarded`.
int supervise(const LaunchOptions& options, pid_t guard);

}  // namespace plait::launcher
