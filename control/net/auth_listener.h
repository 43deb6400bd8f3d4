#pragma once

#include <deque>
#include <thread>

#include "control/env/job.h"
#include "control/net/challenge.h"
#include "control/net/discovery.h"
#include "control/wakeup_fd.h"

namespace plait {

/// The control port. Only a connection that has proved the token gets past it to gRPC. Until then
/// it holds one `Response` of memory, for a few seconds, and there are only so many at a time.
class AuthListener {
 public:
  /// They are called on the listener's own thread.
  struct Callbacks {
    std::function<void(Descriptor)> on_admitted;
    std::function<void(const std::string& address)> on_wrong_token;
  };

  /// Takes the config's port, or a free one for zero. Throws if it cannot.
  explicit AuthListener(const JobConfig& config);
  ~AuthListener();

  int port() const { return record_.port; }
  void open(Callbacks callbacks);

 private:
  struct Caller {
    Descriptor socket;  ///< None once it has been admitted or dropped.
    Clock::time_point arrived_at;
    Challenge challenge;
    Response response;
    size_t received = 0;
  };

  void listen_at(const JobConfig& config);
  void serve();
  /// Drops those that have had their time, and says whether there is room for another.
  bool make_room();
  void greet(const Descriptor& listener);
  void hear(Caller& caller) const;

  DiscoveryRecord record_;
  std::vector<Descriptor> listeners_, discovery_sockets_;
  const WakeupFd closing_;
  Callbacks callbacks_;
  std::deque<Caller> callers_;  // Oldest first.
  std::thread thread_;
};

}  // namespace plait
