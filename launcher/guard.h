#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>

namespace plait::launcher {

/// No process can clean up after its own SIGKILL, so the launcher is two. The one that the user
/// started stays as a guard, which passes signals on; `work` runs in its child, in a session of its
/// own, and is told the guard's id. Whichever outlives the other kills all that is left of the job.
///
/// It returns in both, with the status to exit with. `work` finds `handled_signals` blocked, and
/// gets SIGCONT when the guard dies. There must be no other thread yet.
int run_guarded(const std::function<int(pid_t guard)>& work);

sigset_t handled_signals();

}  // namespace plait::launcher
