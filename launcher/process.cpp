#include "launcher/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "control/env/ancestry.h"
#include "control/system.h"
#include "core/error.h"

namespace plait::launcher {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& string : strings) pointers.push_back(string.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view words = *entry;
    if (!variables.contains(std::string(words.substr(0, words.find('='))))) {
      entries.emplace_back(words);
    }
  }
  for (const auto& [name, value] : variables) entries.push_back(text("{}={}", name, value));
  return entries;
}

std::vector<pid_t> descendants_to_kill() {
  std::multimap<pid_t, pid_t> children;
  const auto is_spared = [own_session = getsid(0), own_group = getpgrp()](const ProcessInfo& one) {
    return own_session == getpid() ? one.group == own_group : one.session == own_session;
  };
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid == 0) continue;
    const std::optional<ProcessInfo> process = ProcessInfo::of(pid);
    if (process && !is_spared(*process)) children.emplace(process->parent, pid);
  }
  std::vector<pid_t> found{getpid()};
  for (size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = children.equal_range(found[next]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
    children.erase(first, last);
  }
  found.erase(found.begin());
  return found;
}

/// Says whether any child is left.
bool reap() {
  pid_t reaped = 0;
  do {
    reaped = waitpid(-1, nullptr, WNOHANG);
  } while (reaped > 0);
  return reaped == 0;
}

}  // namespace

pid_t spawn(const std::vector<std::string>& command,
            const std::map<std::string, std::string>& variables, int out, int err, int in) {
  // Other threads are running, so the child may not allocate.
  std::vector<std::string> words = command, entries = environment_with(variables);
  const std::vector<char*> arguments = pointers_to(words), environment = pointers_to(entries);
  auto [failure, failure_input] = open_pipe();

  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "start a process");
  int error = 0;
  if (child == 0) {
    // Not a session each: Linux shares the cores among sessions first, so one rank could not yield
    // to another.
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(in, STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    for (int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    execvpe(arguments[0], arguments.data(), environment.data());
    error = errno;
    write_all(failure_input.get(), {reinterpret_cast<const char*>(&error), sizeof error});
    _exit(1);
  }
  failure_input = {};
  if (TEMP_FAILURE_RETRY(read(failure.get(), &error, sizeof error)) > 0) {
    fail("cannot run {}: {}", command.front(), std::generic_category().message(error));
  }
  return child;
}

std::pair<Descriptor, Descriptor> open_pipe() {
  int ends[2];
  checked(pipe2(ends, O_CLOEXEC), "open a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::string own_program() {
  // The kernel adds this once the file has been replaced, as by an upgrade.
  constexpr std::string_view kGone = " (deleted)";
  std::error_code ignored;
  const std::string path = std::filesystem::read_symlink("/proc/self/exe", ignored);
  return path.substr(0, path.size() - (path.ends_with(kGone) ? kGone.size() : 0));
}

void kill_descendants() {
  // A process may fork while the list is being read, hence the rounds. One that is stuck in the
  // kernel dies when it comes out, and is not waited for.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  while (reap() && Clock::now() < deadline) {
    const std::vector<pid_t> left = descendants_to_kill();
    if (left.empty()) return;
    for (pid_t pid : left) kill(pid, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

}  // namespace plait::launcher
