#pragma once

#include "launcher/hosts.h"
#include "launcher/options.h"

namespace plait::launcher {

struct SshOptions {
  std::vector<Host> hosts;
  std::vector<std::string> ssh{"ssh"};
  std::vector<std::string> passed_variables;  ///< Names, besides those that always go along.
  std::vector<std::string> arguments;         ///< All that followed `plait launch`.
};

/// Starts a launcher on each host through ssh, passes their output on, and returns the job's exit
/// status. They run the job among themselves; this only replaces those that are lost. It is the
/// `work` of `run_with_watchdog`.
int run_over_ssh(const SshOptions& ssh_options, const LaunchOptions& options, pid_t watchdog);

}  // namespace plait::launcher
