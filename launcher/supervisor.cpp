#include "launcher/supervisor.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "control/coordinator.h"
#include "control/log.h"
#include "core/error.h"
#include "launcher/guard.h"
#include "launcher/process.h"
#include "launcher/relay.h"

namespace plait::launcher {
namespace {

using namespace std::chrono_literals;

/// After a report, ranks that wait get an exception, and this long to unwind. Then come SIGTERM and
/// SIGKILL, in time for the launcher to exit within two seconds.
constexpr std::chrono::milliseconds kUnwinding{1000}, kTerminating{500};

/// Sets what all ranks share, and reads it back as they will, so that a bad PLAIT_* variable is
/// refused once for the job.
JobConfig prepare_environment(const LaunchOptions& options) {
  const auto set = [](const char* name, int value, bool replace = true) {
    setenv(name, std::to_string(value).c_str(), replace ? 1 : 0);
  };
  for (const char* name : {"MASTER_PORT", kOwnerVariable}) unsetenv(name);
  setenv("MASTER_ADDR", options.master_address.c_str(), 1);
  set("WORLD_SIZE", options.ranks);
  set("LOCAL_WORLD_SIZE", options.ranks);
  set("RANK", 0);
  set("LOCAL_RANK", 0);
  set(kLauncherVariable, getpid());
  set("OMP_NUM_THREADS", std::max(1, usable_cores() / options.ranks), /*replace=*/false);
  JobConfig config = JobConfig::from_environment();
  config.master_port = options.master_port;
  return config;
}

class Supervisor {
 public:
  Supervisor(const LaunchOptions& options, const JobConfig& config, pid_t guard)
      : options_(options),
        guard_(guard),
        relay_(options.output, options.ranks),
        coordinator_(config, {[this](const std::string& warning) { announce(warning); },
                              [this](const Verdict& verdict) { report(verdict); }}) {}

  ~Supervisor() { kill_descendants(); }

  int run() {
    for (int rank = 0; rank < options_.ranks; ++rank) start(rank);
    while (!running_.empty()) {
      take_signal(50ms);
      reap();
      if (relay_.is_unread()) stop(SIGPIPE);
      enforce_end();
    }
    while (!coordinator_.await_end()) take_signal({});
    kill_descendants();
    while (!relay_.finish()) {
      take_signal({});
      // Whoever sent the signal is not to be kept waiting by a reader that has stalled.
      if (stopped_by_ != 0 && Clock::now() > *kill_at_ + kTerminating) _exit(128 + stopped_by_);
    }
    if (stopped_by_ != 0) return 128 + stopped_by_;
    const std::optional<Verdict> verdict = coordinator_.verdict();
    return verdict ? verdict->status : 0;
  }

 private:
  void start(int rank) {
    const pid_t pid = spawn(options_.command,
                            {{"RANK", std::to_string(rank)},
                             {"LOCAL_RANK", std::to_string(rank)},
                             {"MASTER_PORT", std::to_string(coordinator_.port())}},
                            relay_.take_input(rank, STDOUT_FILENO).get(),
                            relay_.take_input(rank, STDERR_FILENO).get());
    running_[pid] = rank;
    coordinator_.process_started(rank, pid);
    log_event(text("rank {} is process {}", rank, pid));
  }

  void announce(const std::string& message) {
    if (stopped_by_ == 0) relay_.announce(message, STDERR_FILENO);
  }

  void report(const Verdict& verdict) {
    // That ranks end after a signal is no news, unless the code that was to save their work raised.
    const bool is_news = stopped_by_ == 0 || (stopped_by_ == SIGTERM && !verdict.exception.empty());
    if (!is_news || verdict.report.empty()) return;
    relay_.announce(verdict.report, verdict.status != 0 ? STDERR_FILENO : STDOUT_FILENO);
  }

  void take_signal(std::chrono::nanoseconds limit) {
    const timespec time{0, limit.count()};
    const int signal = sigtimedwait(&signals_, nullptr, &time);
    if (getppid() != guard_) {
      kill_descendants();
      _exit(128 + SIGKILL);
    }
    if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT) {
      stop(signal);
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      for (const auto& [pid, rank] : running_) kill(pid, signal);
    } else if (signal == SIGWINCH) {
      relay_.follow_window_size();
    } else if (signal == SIGTSTP) {
      signal_ranks(SIGSTOP);
      raise(SIGSTOP);
      signal_ranks(SIGCONT);
    }
  }

  void stop(int signal) {
    if (stopped_by_ != 0) {
      if (signal == SIGINT) kill_at_ = Clock::now();
      return;
    }
    if (signal == SIGINT) {
      relay_.mute_errors();  // Each rank would add a KeyboardInterrupt and its traceback.
      announce("plait: interrupted");
    } else if (signal != SIGPIPE) {
      announce(text("plait: ending the job on SIG{}", sigabbrev_np(signal)));
    }
    stopped_by_ = signal;
    signal_ranks(signal == SIGINT ? SIGINT : SIGTERM);
    signal_ranks(SIGCONT);
    if (kill_at_) return;
    kill_at_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                  std::chrono::duration<double>(options_.grace_seconds));
  }

  void enforce_end() {
    const Clock::time_point now = Clock::now();
    if (!kill_at_ && coordinator_.verdict()) {
      terminate_at_ = now + kUnwinding;
      kill_at_ = *terminate_at_ + kTerminating;
    }
    if (terminate_at_ && now >= *terminate_at_) {
      terminate_at_.reset();
      signal_ranks(SIGTERM);
      signal_ranks(SIGCONT);
    }
    if (kill_at_ && now >= *kill_at_) signal_ranks(SIGKILL);
  }

  /// To their process groups, as a rank may be a shell script around the real program.
  void signal_ranks(int signal) const {
    for (const auto& [pid, rank] : running_) kill(-pid, signal);
  }

  void reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      const auto found = running_.find(pid);
      if (found == running_.end()) continue;  // An orphan that was left to us.
      if (WIFSTOPPED(status) || WIFCONTINUED(status)) {
        coordinator_.process_stopped(found->second, WIFSTOPPED(status));
        continue;
      }
      coordinator_.process_ended(found->second, WIFEXITED(status)
                                                    ? ProcessEnd{.status = WEXITSTATUS(status)}
                                                    : ProcessEnd{.signal = WTERMSIG(status)});
      running_.erase(found);
    }
  }

  const LaunchOptions& options_;
  const pid_t guard_;
  const sigset_t signals_ = handled_signals();
  std::map<pid_t, int> running_;
  std::atomic<int> stopped_by_ = 0;
  std::optional<Clock::time_point> terminate_at_, kill_at_;
  Relay relay_;
  Coordinator coordinator_;
};

}  // namespace

int supervise(const LaunchOptions& options, pid_t guard) {
  return Supervisor(options, prepare_environment(options), guard).run();
}

}  // namespace plait::launcher
