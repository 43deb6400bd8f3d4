#include "launcher/supervisor.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "control/coordinator/background_saves.h"
#include "control/coordinator/node_link.h"
#include "control/env/variables.h"
#include "control/log.h"
#include "control/net/network.h"
#include "control/net/token.h"
#include "control/text.h"
#include "control/timing.h"
#include "launcher/output_forwarder.h"
#include "launcher/process.h"
#include "launcher/remote_config.h"
#include "launcher/watchdog.h"

namespace plait::launcher {
namespace {

using namespace std::chrono_literals;

/// After a report, ranks that wait get an exception, and this long to unwind. Then come SIGTERM and
/// SIGKILL, in time for the launcher to exit within two seconds.
constexpr std::chrono::milliseconds kUnwinding{1000}, kTerminating{500};

void set_number(const char* name, int value, bool replace = true) {
  setenv(name, std::to_string(value).c_str(), replace ? 1 : 0);
}

std::string master_of(const LaunchOptions& options) {
  const std::string& named = options.master_address;
  if (named.empty()) return JobConfig{}.master_address;
  if (options.node_count() > 1 || names_loopback(named)) return named;
  if (std::ranges::none_of(addresses_of(named), is_of_this_machine)) {
    fail<ValueError>("--master_addr {} is not an address of this machine", named);
  }
  return JobConfig{}.master_address;
}

/// Sets what the ranks of all attempts share, and reads it back as they will.
JobConfig prepare_environment(const LaunchOptions& options) {
  settings_of_ranks();
  setenv("MASTER_ADDR", master_of(options).c_str(), 1);
  set_number("WORLD_SIZE", options.world_size());
  set_number("LOCAL_WORLD_SIZE", options.ranks());
  set_number("OMP_NUM_THREADS", std::max(1, usable_cores() / options.ranks()), /*replace=*/false);
  if (options.node_count() > 1) {
    Lines sizes;
    for (const int size : options.node_sizes) sizes.push_back(std::to_string(size));
    setenv(kNodeSizesVariable, join(sizes, ",").c_str(), 1);
  } else {
    setenv(kTokenVariable, fresh_token().c_str(), 1);
  }
  JobConfig config = JobConfig::from_environment();
  if (!config.interface.empty()) interface_address(config.interface, "");
  config.master_port = options.master_port;
  return config;
}

/// How an attempt ended on this machine.
struct Outcome {
  int status = 0;
  bool was_stopped = false;
  std::optional<Attempt> next;
};

/// Runs one attempt.
class Supervisor {
 public:
  Supervisor(const LaunchOptions& options, JobConfig config, const Attempt& attempt, pid_t watchdog)
      : options_(options),
        watchdog_(watchdog),
        attempt_(attempt),
        forwarder_(output_of(options, attempt), options.ranks()) {
    const JobMonitor::Callbacks callbacks{
        [this](const std::string& warning) { announce(warning); },
        [this](const JobResult& job_result) { report(job_result); }};
    config.job_name = attempt.name;
    if (options.node_count() == 1) {
      job_monitor_ = &coordinator_.emplace(config, callbacks);
    } else {
      if (options.node_rank == 0)
        coordinator_.emplace(config, JobMonitor::Callbacks{callbacks.on_warning});
      link_ = NodeLink::start(config, options.node_rank, attempt, callbacks, !shows_news());
      job_monitor_ = link_.get();
    }
    port_ = coordinator_ ? coordinator_->port() : config.master_port;
  }

  ~Supervisor() { kill_descendants(); }

  Outcome run() {
    const bool has_begun = await_other_nodes();
    if (has_begun) run_ranks();
    const std::optional<JobResult> job_result = job_monitor_->job_result();
    Outcome outcome{job_result ? job_result->status : 0};
    // An abort is the script's own choice, which it would make again.
    if (has_begun && job_result && job_result->kind != JobResult::Kind::kAbort &&
        attempt_.restarts < attempt_.max_restarts) {
      outcome.next = attempt_;
      ++outcome.next->restarts;
      if (shows_news()) {
        announce(text("plait: restart {} of {}", outcome.next->restarts, attempt_.max_restarts));
      }
    }
    while (!forwarder_.finish()) {
      take_signal({});
      // Whoever sent the signal is not to be kept waiting by a reader that has stalled.
      if (is_out_of_time()) _exit(128 + stopped_by_);
    }
    return stopped_by_ != 0 ? Outcome{128 + stopped_by_, true} : outcome;
  }

 private:
  static OutputOptions output_of(const LaunchOptions& options, const Attempt& attempt) {
    OutputOptions output = options.output;
    output.appends = attempt.restarts > 0;
    output.first_rank = options.ranks_before(options.node_rank);
    return output;
  }

  bool shows_news() const { return !options_.is_remote || options_.node_rank == 0; }

  bool is_out_of_time() const {
    return stopped_by_ != 0 && Clock::now() > *kill_at_ + kTerminating;
  }

  /// Says whether the attempt begins.
  bool await_other_nodes() {
    take_signal({});
    while (link_ && !link_->attempt() && !link_->job_result() && stopped_by_ == 0)
      take_signal(10ms);
    const std::optional<Attempt> agreed = link_ ? link_->attempt() : attempt_;
    if (agreed) attempt_ = *agreed;
    return agreed && stopped_by_ == 0;
  }

  void run_ranks() {
    for (int local_rank = 0; local_rank < options_.ranks(); ++local_rank) start(local_rank);
    while (!running_.empty()) {
      take_signal(50ms);
      reap();
      if (forwarder_.is_unread()) stop(SIGPIPE);
      enforce_end();
    }
    while (!job_monitor_->await_end() && !(link_ && is_out_of_time())) take_signal({});
    kill_descendants();
    if (!link_ || !coordinator_) return;
    // The other nodes have yet to hear how it ended.
    const Clock::time_point deadline = Clock::now() + kLinger;
    while (!coordinator_->await_end() && !is_out_of_time() && Clock::now() < deadline)
      take_signal({});
  }

  void start(int local_rank) {
    const int rank = options_.ranks_before(options_.node_rank) + local_rank;
    // Python orders a set of strings by their hashes. A fixed seed also gives the job that resumes
    // this one the same order.
    const std::string hash_seed = attempt_.hash_seed.empty() ? "0" : attempt_.hash_seed;
    const pid_t pid = spawn(options_.command,
                            {{"RANK", std::to_string(rank)},
                             {"LOCAL_RANK", std::to_string(local_rank)},
                             {"MASTER_PORT", std::to_string(port_)},
                             {"PLAIT_RESTART_COUNT", std::to_string(attempt_.restarts)},
                             {"PYTHONHASHSEED", hash_seed},
                             {kAttemptVariable, attempt_.name}},
                            forwarder_.take_input(local_rank, STDOUT_FILENO).get(),
                            forwarder_.take_input(local_rank, STDERR_FILENO).get());
    running_[pid] = rank;
    job_monitor_->process_started(rank, pid);
    log_event(text("rank {} is process {}", rank, pid));
  }

  void announce(const std::string& message) {
    if (stopped_by_ == 0) forwarder_.announce(message, STDERR_FILENO);
  }

  void report(const JobResult& job_result) {
    // That ranks end after a signal is no news, unless the code that was to save their work raised.
    const bool is_news =
        stopped_by_ == 0 || (stopped_by_ == SIGTERM && !job_result.exception.empty());
    const size_t start = is_news ? 0 : job_result.report.rfind(kLostSave);
    if (start >= job_result.report.size()) return;
    forwarder_.announce(job_result.report.substr(start),
                        job_result.status != 0 ? STDERR_FILENO : STDOUT_FILENO);
  }

  void take_signal(std::chrono::nanoseconds limit) {
    const int signal = await_signal(watchdog_, limit);
    if (is_request_to_stop(signal)) {
      stop(signal);
    } else if (signal == SIGUSR1 || signal == SIGUSR2) {
      for (const auto& [pid, rank] : running_) kill(pid, signal);
    } else if (signal == SIGWINCH) {
      forwarder_.follow_window_size();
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
    // Each rank would add a KeyboardInterrupt and its traceback.
    if (signal == SIGINT) forwarder_.mute_errors();
    if (signal != SIGPIPE && !options_.is_remote) announce(stop_message(signal));
    stopped_by_ = signal;
    signal_ranks(signal == SIGINT ? SIGINT : SIGTERM);
    signal_ranks(SIGCONT);
    if (kill_at_) return;
    kill_at_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                  std::chrono::duration<double>(options_.grace_seconds));
  }

  void enforce_end() {
    const Clock::time_point now = Clock::now();
    if (!kill_at_ && job_monitor_->job_result()) {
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
        job_monitor_->process_stopped(found->second, WIFSTOPPED(status));
        continue;
      }
      job_monitor_->process_ended(found->second, WIFEXITED(status)
                                                     ? ProcessEnd{.status = WEXITSTATUS(status)}
                                                     : ProcessEnd{.signal = WTERMSIG(status)});
      running_.erase(found);
    }
  }

  const LaunchOptions& options_;
  const pid_t watchdog_;
  Attempt attempt_;
  int port_ = 0;
  std::map<pid_t, int> running_;
  std::atomic<int> stopped_by_ = 0;
  std::optional<Clock::time_point> terminate_at_, kill_at_;
  OutputForwarder forwarder_;
  std::optional<Coordinator> coordinator_;  // On node 0.
  std::unique_ptr<NodeLink> link_;          // In a job of several nodes.
  JobMonitor* job_monitor_ = nullptr;
};

}  // namespace

JobConfig settings_of_ranks() {
  for (const char* name : {"MASTER_PORT", kOwnerVariable, kNodeSizesVariable, kAttemptVariable}) {
    unsetenv(name);
  }
  set_number("WORLD_SIZE", 1);
  set_number("RANK", 0);
  set_number("LOCAL_RANK", 0);
  set_number(kLauncherVariable, getpid());
  return JobConfig::from_environment();
}

int supervise(const LaunchOptions& options, pid_t watchdog) {
  const JobConfig config = prepare_environment(options);
  Outcome outcome{.next = Attempt{.max_restarts = options.max_restarts}};
  if (const auto seed = variable("PYTHONHASHSEED"); seed && seed != "random") {
    outcome.next->hash_seed = *seed;
  }
  while (outcome.next) {
    outcome.next->name = fresh_token().substr(0, 16);
    outcome = Supervisor(options, config, *outcome.next, watchdog).run();
  }
  if (!options.is_remote) return outcome.status;
  return outcome.was_stopped ? kNodeLostStatus : std::min(outcome.status, kNodeLostStatus - 1);
}

}  // namespace plait::launcher
