#pragma once

// What /proc shows of this process and of those that started it.

#include <sys/types.h>

#include <optional>
#include <vector>

#include "control/text.h"

namespace plait {

struct ProcessInfo {
  /// Nothing if the process has gone, or the system hides it.
  static std::optional<ProcessInfo> of(pid_t pid);

  Lines command() const;
  /// The "NAME=value" entries that it was started with. Another user's process shows none.
  Lines first_environment() const;

  pid_t pid = 0, parent = 0, group = 0, session = 0;
  bool has_terminal = false;
};

/// This process, its parent, and so on for as far as they can be seen.
std::vector<ProcessInfo> ancestry();

/// Whether each of the variables is in `environment` as it is in this process now, or in neither.
bool has_our_values(const Lines& environment, const Lines& names);

}  // namespace plait
