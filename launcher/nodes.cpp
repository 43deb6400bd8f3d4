#include "launcher/nodes.h"

#include <wordexp.h>

#include "control/env/variables.h"
#include "control/text.h"

namespace plait::launcher {
namespace {

constexpr int kUsualPort = 29500;

/// As a shell would split it, but nothing in it is run.
std::vector<std::string> words_of_command(const std::string& command) {
  wordexp_t expanded{};
  if (wordexp(command.c_str(), &expanded, WRDE_NOCMD) != 0 || expanded.we_wordc == 0) {
    fail<ValueError>("--ssh is \"{}\", but must be a command and its options", command);
  }
  std::vector<std::string> words(expanded.we_wordv, expanded.we_wordv + expanded.we_wordc);
  wordfree(&expanded);
  return words;
}

/// Returns their names.
std::vector<std::string> set_variables(const NodeFlags& flags) {
  if (flags.interface) setenv("PLAIT_INTERFACE", flags.interface->c_str(), 1);
  std::vector<std::string> names;
  for (const std::string& entry : flags.variables) {
    const size_t equals = entry.find('=');
    const std::string& name = names.emplace_back(entry.substr(0, equals));
    const bool is_set = equals == entry.npos
                            ? std::getenv(name.c_str()) != nullptr
                            : setenv(name.c_str(), entry.substr(equals + 1).c_str(), 1) == 0;
    if (!is_set) fail<ValueError>("--env {} names no variable that is set", entry);
  }
  return names;
}

std::vector<Host> hosts_of(const NodeFlags& flags) {
  if (flags.hosts && flags.hostfile) fail<ValueError>("--hosts excludes --hostfile");
  if (!flags.hosts && !flags.hostfile) return {};
  if (flags.node_rank || flags.node_sizes) {
    fail<ValueError>("--hosts and --hostfile start all nodes, so they exclude --{}",
                     flags.node_rank ? "node_rank" : "node_sizes");
  }
  const int ranks = flags.ranks.value_or(1);
  return flags.hosts ? parse_hosts(*flags.hosts, ranks) : read_hostfile(*flags.hostfile, ranks);
}

std::vector<int> sizes_of(const NodeFlags& flags, const std::vector<Host>& hosts) {
  std::vector<int> sizes;
  for (const std::string& size : split(flags.node_sizes.value_or(""), ',')) {
    sizes.push_back(parse_number("one of --node_sizes", trimmed(size), 1, kMostRanksOnNode));
  }
  if (flags.ranks && !sizes.empty()) fail<ValueError>("--node_sizes excludes --nproc_per_node");
  for (const Host& host : hosts) sizes.push_back(host.ranks);
  if (sizes.empty()) sizes.assign(flags.node_count.value_or(1), flags.ranks.value_or(1));
  if (flags.node_count && *flags.node_count != std::ssize(sizes)) {
    fail<ValueError>("--nnodes is {}, but {} are listed", *flags.node_count, sizes.size());
  }
  return sizes;
}

}  // namespace

SshOptions arrange_nodes(const NodeFlags& flags, LaunchOptions& options) {
  SshOptions ssh_options{.hosts = hosts_of(flags), .passed_variables = set_variables(flags)};
  if (flags.ssh) ssh_options.ssh = words_of_command(*flags.ssh);
  options.node_sizes = sizes_of(flags, ssh_options.hosts);
  options.node_rank = flags.node_rank.value_or(0);
  if (options.node_rank < 0 || options.node_rank >= options.node_count()) {
    fail<ValueError>("--node_rank is {}, but must be below --nnodes, which is {}",
                     options.node_rank, options.node_count());
  }
  if (options.world_size() > kMaxWorldSize) {
    fail<ValueError>("that makes {} ranks, but a job has at most {}", options.world_size(),
                     kMaxWorldSize);
  }
  if (ssh_options.hosts.empty() && options.node_count() > 1 && options.master_port == 0) {
    options.master_port = kUsualPort;
  }
  return ssh_options;
}

void arrange_remote_node(const RemoteConfig& remote, LaunchOptions& options) {
  options.is_remote = true;
  options.node_sizes = remote.node_sizes;
  options.node_rank = remote.node_rank;
  options.master_address = remote.master_address;
  options.master_port = remote.master_port;
  // The machines may share the folder.
  options.output.log_folder += text("/node_{}", remote.node_rank);
}

}  // namespace plait::launcher
