#pragma once

// From the flags that describe a job's machines to this launcher's place among them.

#include <optional>

#include "launcher/remote_config.h"
#include "launcher/ssh_launcher.h"

namespace plait::launcher {

struct NodeFlags {
  std::optional<int> ranks, node_count, node_rank;
  std::optional<std::string> node_sizes, hosts, hostfile, ssh, interface;
  std::vector<std::string> variables;
};

/// Fills in the options' nodes and sets the flags' variables. The result has hosts if this launcher
/// is to start others through ssh. Throws if the flags contradict each other.
SshOptions arrange_nodes(const NodeFlags& flags, LaunchOptions& options);

/// The same for one of those others.
void arrange_remote_node(const RemoteConfig& remote, LaunchOptions& options);

}  // namespace plait::launcher
