#pragma once

// What `plait launch --hosts` tells the launcher that it starts on each machine. It all goes
// through ssh's stdin, where no shell reads it and `ps` does not show it. After the remote config
// come single bytes: the number of a signal to raise, or zero as a sign of life.

#include <string>
#include <vector>

#include "control/system.h"

namespace plait::launcher {

/// The subcommand that reads a remote config.
inline constexpr const char* kRemoteCommand = "remote";

/// ssh's own status for a failure. A remote launcher uses it when it leaves a job that may go on.
inline constexpr int kNodeLostStatus = 255;

struct RemoteConfig {
  int node_rank = 0;
  std::vector<int> node_sizes;
  std::string master_address;
  int master_port = 0;
  std::string folder;
  std::vector<std::string> variables;  ///< Each is NAME=value.
  std::vector<std::string> arguments;  ///< Those of `plait launch`, as the user gave them.

  std::string encoded() const;
  /// Throws if it comes from another version of plait.
  static RemoteConfig read_from(int descriptor);
};

/// Moves this process to the config's folder and environment. Returns what was its stdin.
Descriptor apply_environment(const RemoteConfig& remote);

/// Starts a thread that raises the signals that come, and SIGTERM if the line ends or goes silent.
void follow_signals(Descriptor line, double heartbeat_seconds);

}  // namespace plait::launcher
