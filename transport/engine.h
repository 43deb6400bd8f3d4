#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "transport/fabric.h"
#include "transport/transport.h"

namespace plait {

/// Runs one exchange at a time over a fabric. A message is a cell of header and then its elements,
/// padded to a whole cell. They are copied straight into a link and reduced straight out of it.
class Engine {
 public:
  Engine(JobClient& job_client, std::unique_ptr<Fabric> fabric);

  void run(const Exchange& exchange);

 private:
  struct Peer {
    Sender* sender = nullptr;
    Receiver* receiver = nullptr;
    uint64_t received = 0;
    /// The messages of this exchange that are next on the two links, or -1.
    int send = -1, receive = -1;
    bool unflushed = false;
    int last_label = 0;
  };
  struct Progress {
    uint64_t sequence = 0;
    int64_t bytes = 0, done = 0;
    int next = -1;  ///< The following message on the same link.
    bool begun = false;
    bool may_offer = false;
  };

  void open();
  void begin(const Exchange& exchange);
  void choose_single_copies();
  void drive();
  /// Yields the core, unless that has lately been dear.
  bool give_way();
  /// Each moves what it can without waiting, and says whether that was anything.
  bool push(int rank);
  bool pull(int rank);
  bool push_elements(Sender& sender, const Send& send, Progress& progress);
  bool pull_elements(Receiver& receiver, const Receive& receive, Progress& progress);
  void check_header(int index, const std::byte* cell);
  /// The bytes of a receive that may be written, given those that it must not overtake.
  int64_t allowance(const Receive& receive, const Progress& progress) const;
  void sleep(std::chrono::microseconds idle);
  const TransferLabel& label(int index) const;

  JobClient& job_client_;
  const std::unique_ptr<Fabric> fabric_;
  std::vector<Peer> peers_;
  bool is_open_ = false, interrupted_ = false;
  /// Before it sleeps, and only if every rank can have a core to itself.
  bool may_spin_ = false;
  std::chrono::steady_clock::time_point no_yield_until_;

  // These describe the current exchange, and are members only to keep their memory.
  const Exchange* exchange_ = nullptr;
  std::vector<Progress> sends_, receives_;
  std::vector<int> active_;
  std::vector<Awaited> awaited_;
  std::vector<Link*> stalled_;
  const TransferLabel no_label_;
};

}  // namespace plait
