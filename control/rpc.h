#pragma once

// The two ends of wire.proto's service, as event loops. One thread drives each; only `wake` may be
// called from another.

#include <functional>
#include <memory>
#include <string>

#include "control/system.h"

namespace plait {

namespace wire {
class Notice;
class Request;
}  // namespace wire

/// Names one open call. Zero is none.
using CallId = uint64_t;

class RpcServer {
 public:
  /// Gets each request, and then null when the call has ended.
  using Handler = std::function<void(CallId, wire::Request*)>;

  /// Port 0 picks a free one. Throws if the port is taken.
  RpcServer(const std::string& numeric_address, int port, Handler handler);
  ~RpcServer();

  int port() const;
  /// Handles what has happened, first waiting up to `limit` for something to.
  void poll(std::chrono::milliseconds limit);
  void wake();
  /// Does nothing if the call has ended.
  void send(CallId call, const wire::Notice& notice);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class RpcClient {
 public:
  /// Gets each notice, and then null when the call has ended.
  using Handler = std::function<void(const wire::Notice*)>;

  /// A `patient` client keeps trying until the server is there.
  RpcClient(const std::string& numeric_address, int port, bool patient, Handler handler);
  ~RpcClient();

  void poll(std::chrono::milliseconds limit);
  void wake();
  void send(wire::Request request);
  /// Whether earlier requests are still waiting to go out.
  bool is_backed_up() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace plait
