#pragma once

#include <memory>
#include <optional>

#include "control/env/job.h"

namespace plait {

/// How a process ended: with a status, or by a signal if that is not zero.
struct ProcessEnd {
  int status = 0;
  int signal = 0;

  /// As a shell reports it.
  int code() const { return signal != 0 ? 128 + signal : status; }
};

/// A launcher reports its processes to the job's monitor, and learns from it how the job ended.
class JobMonitor {
 public:
  /// They are called on the job monitor's own thread.
  struct Callbacks {
    std::function<void(const std::string&)> on_warning;
    std::function<void(const JobResult&)> on_job_result;
  };

  virtual ~JobMonitor() = default;

  // What only a launcher can see.
  virtual void process_started(int rank, int pid) = 0;
  virtual void process_stopped(int rank, bool stopped) = 0;
  virtual void process_ended(int rank, ProcessEnd end) = 0;

  /// Waits a moment for every rank to be gone or to have been told the job's result, and says
  /// whether that is so.
  virtual bool await_end() = 0;
  virtual std::optional<JobResult> job_result() const = 0;
};

/// The one place that knows every rank of a job. It passes on their addresses, listens to their
/// heartbeats, and decides whether and why the job has failed. It runs on a thread of its own, in
/// the launcher of node 0 or else in rank 0.
class Coordinator : public JobMonitor {
 public:
  /// Listens at the config's master address; port 0 picks a free one. Throws if it cannot. Both
  /// callbacks are optional.
  explicit Coordinator(const JobConfig& config, Callbacks callbacks = {});
  ~Coordinator() override;

  int port() const;

  void process_started(int rank, int pid) override;
  void process_stopped(int rank, bool stopped) override;
  void process_ended(int rank, ProcessEnd end) override;
  bool await_end() override;
  std::optional<JobResult> job_result() const override;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace plait
