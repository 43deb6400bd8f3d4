#pragma once

// The machines that --hosts and --hostfile name.

#include <string>
#include <vector>

namespace plait::launcher {

struct Host {
  std::string login;  ///< As ssh takes it: a name or an address, perhaps after "user@".
  int ranks = 0;

  std::string name() const { return login.substr(login.rfind('@') + 1); }
};

/// "a,b:4,user@c". A host without a count gets `ranks`, and one that is named again adds up.
std::vector<Host> parse_hosts(const std::string& list, int ranks);

/// A host to a line, as above or followed by "slots=4".
std::vector<Host> read_hostfile(const std::string& path, int ranks);

}  // namespace plait::launcher
