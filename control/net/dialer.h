#pragma once

#include <vector>

#include "control/env/job.h"
#include "control/net/challenge.h"
#include "control/system.h"
#include "core/error.h"

namespace plait {

/// A coordinator, and how to get in.
struct Destination {
  enum class Patience {
    kNone,
    kForServer,   ///< Keeps trying while nobody listens.
    kForNetwork,  ///< Also while the name is unknown or there is no route.
  };

  /// It reads the user's token file if the job needs that.
  static Destination of(const JobConfig& config, Patience patience);
  /// "port 29500 on a.example"
  std::string str() const;

  std::string host;
  int port = 0;  ///< Zero to ask the discovery socket of `job_name`.
  std::string job_name;
  std::string token;  ///< Empty to ask the discovery socket.
  Patience patience = Patience::kNone;
  /// It only asks for the status, so it may use the token of any job of this user.
  bool is_observer = false;
};

/// A connection to a coordinator on which both sides have proved the token.
struct Connection {
  Descriptor socket;
  std::string near_address, far_address;
  std::string token;
};

/// Nobody answered.
struct Unreachable : Error {
  using Error::Error;
};

/// The other side of an `AuthListener`. It tries each address of the host in turn.
class Dialer {
 public:
  /// Throws if the host is unknown and there is no patience for that.
  explicit Dialer(Destination destination);

  /// Works for about `limit`. The result has no socket until the work is done. Throws if it never
  /// will be.
  Connection advance(std::chrono::milliseconds limit);

 private:
  enum class Stage { kResting, kConnecting, kAwaitingChallenge, kAwaitingAuthReply };

  void enter(Stage stage, Clock::duration limit);
  void begin_round();
  void call_next();
  void hang_up(int error);
  /// Says whether the message is whole.
  bool receive(void* message, size_t size);
  void respond();
  Connection accept_auth_reply();

  Destination destination_;
  std::vector<std::string> addresses_;
  size_t tried_ = 0;
  int port_ = 0;
  bool has_route_ = false, is_busy_ = false;  // Of any address in this round.
  std::chrono::milliseconds pause_{10};

  Stage stage_ = Stage::kResting;
  Clock::time_point deadline_;
  Descriptor socket_;
  std::string token_;
  Challenge challenge_;
  Response response_;
  AuthReply auth_reply_;
  size_t received_ = 0;
};

}  // namespace plait
