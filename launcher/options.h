#pragma once

#include <numeric>
#include <string>
#include <vector>

namespace plait::launcher {

inline constexpr int kMostRanksOnNode = 4096, kMostNodes = 4096;

struct OutputOptions {
  bool prefix = false;
  std::vector<int> shown_ranks;  ///< Empty for all.
  bool to_terminal = true;
  bool to_files = false;
  std::string log_folder = "log";
  bool appends = false;  ///< To the files of an earlier attempt.
  int first_rank = 0;
};

struct LaunchOptions {
  int ranks() const { return node_sizes[node_rank]; }
  int ranks_before(int node) const {
    return std::accumulate(node_sizes.begin(), node_sizes.begin() + node, 0);
  }
  int node_count() const { return static_cast<int>(node_sizes.size()); }
  int world_size() const { return ranks_before(node_count()); }

  std::vector<int> node_sizes{1};
  int node_rank = 0;
  std::string master_address;  ///< Empty if the user named none.
  int master_port = 0;
  int max_restarts = 0;
  /// `plait launch --hosts` started this launcher, and shows the output of all in one place.
  bool is_remote = false;
  double grace_seconds = 5;
  OutputOptions output;
  std::vector<std::string> command;
};

}  // namespace plait::launcher
