#include "control/env/ancestry.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/error.h"

namespace plait {
namespace {

std::string contents_of(pid_t process, const char* file) {
  std::ostringstream contents;
  contents << std::ifstream(text("/proc/{}/{}", process, file)).rdbuf();
  return contents.str();
}

}  // namespace

std::optional<ProcessInfo> ProcessInfo::of(pid_t pid) {
  const std::string facts = contents_of(pid, "stat");
  // The fields follow the command's name, which may itself hold spaces and parentheses.
  std::istringstream fields(facts.substr(facts.rfind(')') + 1));
  ProcessInfo info{.pid = pid};
  char state = 0;
  int terminal = 0;
  if (!(fields >> state >> info.parent >> info.group >> info.session >> terminal))
    return std::nullopt;
  info.has_terminal = terminal != 0;
  return info;
}

Lines ProcessInfo::command() const { return split(contents_of(pid, "cmdline"), '\0'); }

Lines ProcessInfo::first_environment() const { return split(contents_of(pid, "environ"), '\0'); }

std::vector<ProcessInfo> ancestry() {
  std::vector<ProcessInfo> found;
  for (auto next = ProcessInfo::of(getpid()); next; next = ProcessInfo::of(next->parent)) {
    found.push_back(*next);
  }
  return found;
}

bool has_our_values(const Lines& environment, const Lines& names) {
  return std::ranges::all_of(names, [&](const std::string& name) {
    const auto entry = std::ranges::find_if(
        environment, [&](const std::string& one) { return one.starts_with(name + "="); });
    const char* ours = std::getenv(name.c_str());
    if (entry == environment.end()) return ours == nullptr;
    return ours != nullptr && entry->substr(name.size() + 1) == ours;
  });
}

}  // namespace plait
