#pragma once

#include <deque>
#include <thread>

#include "control/beacon.h"
#include "control/challenge.h"
#include "control/job.h"

namespace plait {

/// The control port. Only a connection that has proved the token gets past it to gRPC. Until then
/// it holds one `Response` of memory, for a few seconds, and there are only so many at a time.
class Gate {
 public:
  /// They are called on the gate's own thread.
  struct Callbacks {
    std::function<void(Descriptor)> on_admitted;
    std::function<void(const std::string& address)> on_wrong_token;
  };

  /// Takes the config's port, or a free one for zero. Throws if it cannot.
  explicit Gate(const JobConfig& config);
  ~Gate();

  int port() const { return invitation_.port; }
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

  Invitation invitation_;
  std::vector<Descriptor> listeners_, beacons_;
  Descriptor closing_;
  Callbacks callbacks_;
  std::deque<Caller> callers_;  // Oldest first.
  std::thread thread_;
};

}  // namespace plait
