#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "control/rank/job_client.h"
#include "core/device.h"
#include "transport/nccl/nccl.h"

namespace plait {

/// A rank's NCCL communicators, each known by its ranks in ascending order.
///
/// A kernel of NCCL waits for ever for a peer that is gone, and the rank may then block inside any
/// call of CUDA. So a thread watches the job, and aborts all communicators when it fails.
class Communicators {
 public:
  using Ranks = std::vector<int>;

  Communicators(JobClient& job_client, Device& device) : job_client_(job_client), device_(device) {}
  ~Communicators() { abort("the rank is leaving its job"); }
  Communicators(const Communicators&) = delete;
  Communicators& operator=(const Communicators&) = delete;

  const Nccl& library();
  bool has(const Ranks& ranks) const { return open_.contains(ranks); }
  bool empty() const { return open_.empty(); }

  /// All of the ranks must be about to call it too.
  void open(const Ranks& ranks, const Nccl::Id& id);
  /// Returns when the calls are on the stream. Their peers are indices into `ranks`.
  void issue(const Ranks& ranks, std::span<const Nccl::Call> calls, void* stream);
  /// Throws if the communicators have been aborted, after which the GPU's results are worthless.
  void check();
  /// For a rank whose transfers have all ended.
  void close();
  void abort(const std::string& reason);

 private:
  template <class Start>
  void start_and_settle(Start start);
  void watch();
  void stop_watching();
  /// These two need the mutex.
  void poll();
  void abort_all(const std::string& reason);

  JobClient& job_client_;
  Device& device_;
  const Nccl* library_ = nullptr;
  /// Only the rank's own thread changes the keys. A value is null once it is aborted.
  std::map<Ranks, Nccl::Communicator> open_;

  /// Held by any thread that is inside NCCL.
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopped_ = false;
  std::thread watcher_;
  std::string failure_;
  std::atomic<bool> has_failed_ = false;
  std::chrono::steady_clock::time_point failed_at_;
};

}  // namespace plait
