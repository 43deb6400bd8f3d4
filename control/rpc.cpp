#include "control/rpc.h"

#include <arpa/inet.h>
#include <grpcpp/alarm.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <deque>
#include <map>
#include <mutex>

#include "control/wire.grpc.pb.h"
#include "core/error.h"

namespace plait {
namespace {

/// What to do when an operation completes. Its address is the operation's tag.
using Completion = std::function<void(bool ok)>;

class EventLoop {
 public:
  explicit EventLoop(grpc::CompletionQueue& queue) : queue_(queue) {}

  void poll(std::chrono::milliseconds limit) {
    // Bounded, so that a flood of events cannot starve the caller's timers.
    constexpr int kMostEvents = 1024;
    void* tag = nullptr;
    bool ok = false;
    for (int events = 0; events < kMostEvents; ++events) {
      const gpr_timespec wait = gpr_time_from_millis(events == 0 ? limit.count() : 0, GPR_TIMESPAN);
      if (queue_.AsyncNext(&tag, &ok, wait) != grpc::CompletionQueue::GOT_EVENT) return;
      (*static_cast<Completion*>(tag))(ok);
    }
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    if (alarm_) return;
    alarm_ = std::make_unique<grpc::Alarm>();
    alarm_->Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &woken_);
  }

  /// Discards the operations that are left, which the caller has cancelled.
  void drain() {
    queue_.Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
    }
  }

 private:
  grpc::CompletionQueue& queue_;
  std::mutex mutex_;
  std::unique_ptr<grpc::Alarm> alarm_;
  Completion woken_ = [this](bool) {
    const std::lock_guard lock(mutex_);
    alarm_.reset();
  };
};

/// Keeps one read outstanding on a gRPC stream, and queues writes, as it allows one at a time.
template <class In, class Out>
class Duplex {
 public:
  explicit Duplex(std::function<void(In*)> deliver) : deliver_(std::move(deliver)) {}

  template <class ReaderWriter>
  void open(ReaderWriter& stream) {
    read_ = [this, &stream] { stream.Read(&incoming_, &was_read_); };
    write_ = [this, &stream] { stream.Write(outgoing_.front(), &was_written_); };
    read_();
    write_next();
  }

  void send(Out message) {
    if (ended_) return;
    outgoing_.push_back(std::move(message));
    write_next();
  }

  bool is_backed_up() const { return !outgoing_.empty(); }
  /// Whether the stream has ended, and gRPC holds no tag of this object.
  bool is_spent() const { return ended_ && !writing_; }

 private:
  void write_next() {
    if (!write_ || writing_ || ended_ || outgoing_.empty()) return;
    writing_ = true;
    write_();
  }

  std::function<void(In*)> deliver_;
  std::function<void()> read_, write_;
  In incoming_;
  std::deque<Out> outgoing_;
  bool writing_ = false, ended_ = false;
  Completion was_read_ = [this](bool ok) {
    ended_ = !ok;
    deliver_(ok ? &incoming_ : nullptr);
    if (ok) read_();
  };
  Completion was_written_ = [this](bool ok) {
    writing_ = false;
    outgoing_.pop_front();
    if (ok) write_next();
  };
};

bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

std::string with_port(const std::string& address, int port) {
  return is_ipv6(address) ? text("[{}]:{}", address, port) : text("{}:{}", address, port);
}

/// gRPC would only log why it cannot listen, and at length.
void require_free(const std::string& address, int port) {
  sockaddr_in four{.sin_family = AF_INET, .sin_port = htons(port)};
  sockaddr_in6 six{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  inet_pton(AF_INET, address.c_str(), &four.sin_addr);
  inet_pton(AF_INET6, address.c_str(), &six.sin6_addr);
  const std::string action = "listen on " + with_port(address, port);
  const Descriptor probe(checked(
      socket(is_ipv6(address) ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), action));
  const int on = 1;
  setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const int result = is_ipv6(address)
                         ? bind(probe.get(), reinterpret_cast<sockaddr*>(&six), sizeof six)
                         : bind(probe.get(), reinterpret_cast<sockaddr*>(&four), sizeof four);
  if (result < 0 && errno == EADDRINUSE) {
    fail("port {} on {} is already in use; choose another master port", port, address);
  }
  checked(result, action);
}

}  // namespace

struct RpcServer::State {
  struct Call {
    explicit Call(std::function<void(wire::Request*)> deliver) : duplex(std::move(deliver)) {}
    grpc::ServerContext context;
    grpc::ServerAsyncReaderWriter<wire::Notice, wire::Request> stream{&context};
    Duplex<wire::Request, wire::Notice> duplex;
  };

  void accept_next() {
    const CallId id = ++newest;
    calls[id] = std::make_unique<Call>([this, id](wire::Request* request) {
      if (request == nullptr) ended.push_back(id);
      handler(id, request);
    });
    Call& call = *calls[id];
    service.RequestAttend(&call.context, &call.stream, queue.get(), queue.get(), &accepted);
  }

  Handler handler;
  wire::Job::AsyncService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<EventLoop> loop;
  std::map<CallId, std::unique_ptr<Call>> calls;
  std::vector<CallId> ended;
  CallId newest = 0;
  int port = 0;
  Completion accepted = [this](bool ok) {
    if (!ok) return;
    calls[newest]->duplex.open(calls[newest]->stream);
    accept_next();
  };
};

RpcServer::RpcServer(const std::string& numeric_address, int port, Handler handler)
    : state_(std::make_unique<State>()) {
  require_free(numeric_address, port);
  state_->handler = std::move(handler);
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);  // Or two jobs could share a port.
  builder.AddListeningPort(with_port(numeric_address, port), grpc::InsecureServerCredentials(),
                           &state_->port);
  builder.RegisterService(&state_->service);
  state_->queue = builder.AddCompletionQueue();
  state_->server = builder.BuildAndStart();
  if (!state_->server) fail("cannot listen on {}", with_port(numeric_address, port));
  state_->loop = std::make_unique<EventLoop>(*state_->queue);
  state_->accept_next();
}

RpcServer::~RpcServer() {
  state_->server->Shutdown(gpr_inf_past(GPR_CLOCK_MONOTONIC));
  state_->loop->drain();
}

int RpcServer::port() const { return state_->port; }

void RpcServer::poll(std::chrono::milliseconds limit) {
  state_->loop->poll(limit);
  std::erase_if(state_->ended, [&](CallId id) {
    return state_->calls[id]->duplex.is_spent() && state_->calls.erase(id) > 0;
  });
}

void RpcServer::wake() { state_->loop->wake(); }

void RpcServer::send(CallId call, const wire::Notice& notice) {
  const auto found = state_->calls.find(call);
  if (found != state_->calls.end()) found->second->duplex.send(notice);
}

struct RpcClient::State {
  explicit State(Handler handler) : handler(std::move(handler)) {}

  Handler handler;
  grpc::CompletionQueue queue;
  EventLoop loop{queue};
  std::unique_ptr<wire::Job::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<wire::Request, wire::Notice>> stream;
  Duplex<wire::Notice, wire::Request> duplex{[this](wire::Notice* notice) { handler(notice); }};
  Completion started = [this](bool ok) {
    if (ok) {
      duplex.open(*stream);
    } else {
      handler(nullptr);
    }
  };
};

RpcClient::RpcClient(const std::string& numeric_address, int port, bool patient, Handler handler)
    : state_(std::make_unique<State>(std::move(handler))) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // Ranks that are threads of one process still get a connection each.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // Rank 0 may start a moment after the others, and the default is to try again after a second.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
  const std::string target =
      (is_ipv6(numeric_address) ? "ipv6:" : "ipv4:") + with_port(numeric_address, port);
  state_->stub = wire::Job::NewStub(
      grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments));
  state_->context.set_wait_for_ready(patient);
  state_->stream = state_->stub->AsyncAttend(&state_->context, &state_->queue, &state_->started);
}

RpcClient::~RpcClient() {
  state_->context.TryCancel();
  state_->loop.drain();
}

void RpcClient::poll(std::chrono::milliseconds limit) { state_->loop.poll(limit); }

void RpcClient::wake() { state_->loop.wake(); }

void RpcClient::send(wire::Request request) { state_->duplex.send(std::move(request)); }

bool RpcClient::is_backed_up() const { return state_->duplex.is_backed_up(); }

}  // namespace plait
