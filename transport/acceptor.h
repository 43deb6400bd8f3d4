#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "control/wakeup_fd.h"
#include "transport/handshake.h"

namespace plait {

/// Answers a rank's listening sockets on a thread of its own, so that a peer need not wait for the
/// rank, and no stranger can hold it up. It lets in one connection from each rank.
class Acceptor {
 public:
  /// Callers that have not proved the key yet. Past this many, the oldest makes way.
  static constexpr size_t kMostCallers = 128;
  /// The time that a caller has for its proof. A rank that was too slow calls again.
  static constexpr std::chrono::seconds kPatience{10};

  /// `arrivals` is notified when there is something to `take`.
  Acceptor(std::vector<Descriptor> listeners, HandshakeParams params, int world_size,
           const WakeupFd& arrivals, Clock::duration patience = kPatience);
  ~Acceptor();

  /// The connection from `peer`, if it has come. Throws if the acceptor cannot go on.
  Descriptor take(int peer);

 private:
  struct Caller {
    Descriptor socket;
    Handshake handshake;
    Clock::time_point since;
  };

  void serve();
  /// The time from which there is room for another caller.
  Clock::time_point opening() const;
  void answer(const Descriptor& listener);
  /// Closes or hands over the caller's socket if its handshake is at an end.
  void advance_handshake(Caller& caller);
  void note_trouble(const std::string& trouble);

  const std::vector<Descriptor> listeners_;
  const HandshakeParams params_;
  const Clock::duration patience_;
  const WakeupFd& arrivals_;
  const WakeupFd closing_;
  std::deque<Caller> callers_;
  Clock::time_point paused_until_;

  std::mutex mutex_;
  std::vector<Descriptor> admitted_;
  std::string trouble_;
  std::thread thread_;
};

}  // namespace plait
