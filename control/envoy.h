#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "control/job.h"
#include "control/logbook.h"
#include "control/secret.h"

namespace plait {

/// What a rank of a job on several machines learns when all have joined.
struct Surroundings {
  std::vector<int> machines;  ///< Empty if the config has the `node_sizes`.
  std::string own_address;    ///< At which the other machines can reach this one.
};

/// The thread that speaks for a rank to the coordinator. It needs nothing from the rank's own
/// threads, so a rank that computes for an hour, even under Python's GIL, is still alive.
class Envoy {
 public:
  Envoy(const JobConfig& config, const Logbook& logbook, Embedder embedder);
  ~Envoy();

  void publish(const std::string& address);
  std::optional<std::string> address_of(int peer);
  /// Each waits up to `limit` for the coordinator to tell it.
  std::optional<Secret> data_key(Clock::duration limit);
  std::optional<Surroundings> surroundings(Clock::duration limit);
  void report(const Mismatch& mismatch);
  void part(const Parting& parting);
  /// Sends the next heartbeat ahead of its time.
  void pulse_now();

  /// Whether the coordinator has had its last word, or is lost.
  bool is_dismissed() const { return dismissed_.load(std::memory_order_acquire); }
  /// Waits a moment for that.
  void await_dismissal();
  std::optional<Verdict> verdict() const;
  /// Ends the thread and closes the connection. It waits for `Embedder::locate` to return.
  void stop();

 private:
  class State;
  std::atomic<bool> dismissed_ = false;
  std::unique_ptr<State> state_;
};

}  // namespace plait
