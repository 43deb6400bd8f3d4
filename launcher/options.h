#pragma once

#include <string>
#include <vector>

namespace plait::launcher {

struct OutputOptions {
  bool prefix = false;
  std::vector<int> shown_ranks;  ///< Empty for all.
  bool to_terminal = true;
  bool to_files = false;
  std::string log_folder = "log";
};

struct LaunchOptions {
  int ranks = 1;
  std::string master_address = "127.0.0.1";
  int master_port = 0;
  double grace_seconds = 5;
  OutputOptions output;
  std::vector<std::string> command;
};

}  // namespace plait::launcher
