#pragma once

#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>

namespace plait::launcher {

/// No process can clean up after its own SIGKILL, so the launcher is two. The one that the user
/// started stays as a watchdog, which passes signals on; `work` runs in its child, in a session of
/// its own, and is told the watchdog's id. Whichever outlives the other kills all that is left of
/// the job.
///
/// It returns in both, with the status to exit with. `work` finds the signals blocked, and
/// gets SIGCONT when the watchdog dies. There must be no other thread yet.
int run_with_watchdog(const std::function<int(pid_t watchdog)>& work,
                      std::optional<int> status_if_killed = {});

/// For `work`: the next signal within `limit`, if there is one. If the watchdog has died, it kills
/// what is left of the job and does not return.
int await_signal(pid_t watchdog, std::chrono::nanoseconds limit);

bool is_request_to_stop(int signal);
/// What the launcher says to such a request.
std::string stop_message(int signal);

}  // namespace plait::launcher
