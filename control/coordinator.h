#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "control/job.h"

namespace plait {

/// How a process ended: with a status, or by a signal if that is not zero.
struct ProcessEnd {
  int status = 0;
  int signal = 0;

  /// As a shell reports it.
  int code() const { return signal != 0 ? 128 + signal : status; }
};

/// The one place that knows every rank of a job. It passes on their addresses, listens to their
/// heartbeats, and decides whether and why the job has failed. It runs on a thread of its own, in
/// the launcher or else in rank 0.
class Coordinator {
 public:
  /// Both are optional, and are called on the coordinator's thread.
  struct Callbacks {
    std::function<void(const std::string&)> on_warning;
    std::function<void(const Verdict&)> on_verdict;
  };

  /// Listens at the config's master address; port 0 picks a free one. Throws if it cannot.
  explicit Coordinator(const JobConfig& config, Callbacks callbacks = {});
  ~Coordinator();

  int port() const;

  // What only a launcher can see.
  void process_started(int rank, int pid);
  void process_stopped(int rank, bool stopped);
  void process_ended(int rank, ProcessEnd end);

  /// Waits a moment for every rank to be gone or to have been told the verdict, and says whether
  /// that is so.
  bool await_end();
  std::optional<Verdict> verdict() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Where a coordinator listens.
struct JobAddress {
  std::string host;
  int port = 0;
};

/// The jobs of this user whose coordinators run on this machine.
std::vector<JobAddress> running_jobs();

/// A table of what each rank of a running job is doing. Throws if there is no such job.
std::string job_status(const JobAddress& job);

}  // namespace plait
