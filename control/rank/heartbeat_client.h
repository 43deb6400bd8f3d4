#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "control/env/job.h"
#include "control/net/secret.h"
#include "control/rank/flight_recorder.h"

namespace plait {

/// What a rank of a job on several machines learns when all have joined.
struct Topology {
  std::vector<int> machines;  ///< Empty if the config has the `node_sizes`.
  std::string own_address;    ///< At which the other machines can reach this one.
};

/// A rank's connection to the coordinator, with a thread. It needs nothing from the rank's own
/// threads, so a rank that computes for an hour, even under Python's GIL, is still alive.
class HeartbeatClient {
 public:
  static std::unique_ptr<HeartbeatClient> start(const JobConfig& config,
                                                const FlightRecorder& flight_recorder,
                                                ProgramCallbacks program_callbacks);
  virtual ~HeartbeatClient() = default;

  virtual void publish(const std::string& address) = 0;
  virtual std::optional<std::string> address_of(int peer) = 0;
  /// Each waits up to `limit` for the coordinator to tell it.
  virtual std::optional<Secret> data_key(Clock::duration limit) = 0;
  virtual std::optional<Topology> topology(Clock::duration limit) = 0;
  virtual void report(const Mismatch& mismatch) = 0;
  virtual void notify_exit(const ExitNotice& exit_notice) = 0;
  /// Sends the next heartbeat ahead of its time.
  virtual void heartbeat_now() = 0;

  /// Whether the coordinator has sent its final notice, or is lost.
  bool is_session_over() const { return session_over_.load(std::memory_order_acquire); }
  /// Waits a moment for that.
  virtual void await_session_end() = 0;
  virtual std::optional<JobResult> job_result() const = 0;
  /// Ends the thread and closes the connection. It waits for `ProgramCallbacks::locate` to return.
  virtual void stop() = 0;

 protected:
  std::atomic<bool> session_over_ = false;
};

}  // namespace plait
