#include "control/net/auth_listener.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstring>

#include "control/env/external_launchers.h"
#include "control/net/network.h"
#include "control/net/token.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostCallers = 256;
/// The time to answer when others wait for a place. A rank that misses it just calls again.
constexpr auto kCrowdedLimit = 250ms;

/// Each rank holds a connection, and the usual soft limit is 1,024 open files.
void allow_connections(int world_size) {
  rlimit files{};
  const rlim_t needed = 2 * static_cast<rlim_t>(world_size) + 2 * kMostCallers;
  if (getrlimit(RLIMIT_NOFILE, &files) < 0 || files.rlim_cur >= needed) return;
  files.rlim_cur = std::min(needed, files.rlim_max);
  setrlimit(RLIMIT_NOFILE, &files);
}

/// A launcher without --node_rank takes itself for node 0, and so never calls the real one.
const char* advice_for_second_node_0(const JobConfig& config) {
  return config.node_sizes.empty() ? "" : "; if this is not node 0, set its --node_rank";
}

std::vector<std::string> addresses_for(const JobConfig& config) {
  const std::string& master = config.master_address;
  // A pod's name may be published only once it runs, or be that of a service in front of it.
  if (config.node_count != 1 && is_shared_name(master) && is_on_kubernetes()) return {"::"};
  std::vector<std::string> addresses = addresses_of(master);
  std::erase_if(addresses, std::not_fn(is_of_this_machine));
  if (addresses.empty()) {
    fail(
        "the master address must be one of the machine that runs rank 0, but {} is not one of {}{}",
        master, host_name(), advice_for_second_node_0(config));
  }
  // The machine's own name is often a loopback address here, and another one elsewhere.
  if (config.node_count != 1 && is_shared_name(master)) return {"::"};
  return addresses;
}

/// None, and errno, if it cannot.
Descriptor listener_at(const std::string& address, int port) {
  const SocketAddress place(address, port);
  Descriptor listener = open_socket(place.family());
  if (!listener) return address == "::" ? listener_at("0.0.0.0", port) : Descriptor();
  const int on = 1, off = 0;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (is_ipv6(address)) setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  const bool listens = bind(listener.get(), place.get(), place.size()) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? std::move(listener) : Descriptor();
}

}  // namespace

AuthListener::AuthListener(const JobConfig& config)
    : record_{config.master_port, config.token, config.token.empty() && config.node_count == 1} {
  if (config.token.empty()) {
    record_.token = record_.is_for_ranks ? fresh_token() : users_token();
  }
  allow_connections(config.world_size);
  listen_at(config);
  if (config.master_port != 0 || config.launched || config.job_name.empty()) return;
  if (!discovery_sockets_.emplace_back(open_discovery_socket(discovery_name(config.job_name)))) {
    fail("another process is already rank 0 of the job \"{}\"", config.job_name);
  }
}

AuthListener::~AuthListener() {
  closing_.notify();
  if (thread_.joinable()) thread_.join();
}

void AuthListener::listen_at(const JobConfig& config) {
  const bool is_any_port = port() == 0;
  for (const std::string& address : addresses_for(config)) {
    Descriptor listener = listener_at(address, port());
    if (!listener && is_any_port && !listeners_.empty()) continue;
    const bool is_everywhere = address == "::" || address == "0.0.0.0";
    const std::string place = text("port {} on {}", port(), is_everywhere ? host_name() : address);
    if (!listener && errno == EADDRINUSE) {
      fail("{} is already in use; choose another master port{}", place,
           advice_for_second_node_0(config));
    }
    checked(listener.get(), "listen at " + place);
    record_.port = SocketAddress::near_end_of(listener.get()).port();
    listeners_.push_back(std::move(listener));
    const JobAddress job{is_everywhere ? "127.0.0.1" : address, port()};
    if (!discovery_sockets_.emplace_back(open_discovery_socket(discovery_name(job))) &&
        record_.is_for_ranks) {
      fail("another process claims to be the job at {}; choose another master port", place);
    }
  }
}

void AuthListener::open(Callbacks callbacks) {
  callbacks_ = std::move(callbacks);
  thread_ = std::thread([this] { serve(); });
}

void AuthListener::serve() {
  while (true) {
    const bool has_room = make_room();
    std::vector<pollfd> watched{closing_.watched()};
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    for (const Descriptor& discovery_socket : discovery_sockets_)
      watched.push_back({discovery_socket.get(), POLLIN, 0});
    for (const Descriptor& one : listeners_) watched.push_back({has_room ? one.get() : -1, POLLIN});
    poll(watched.data(), watched.size(), callers_.empty() ? -1 : kBlockingSlice.count());

    auto next = watched.begin();
    const auto is_ready = [&] { return (next++)->revents != 0; };
    if (is_ready()) return;
    for (Caller& caller : callers_) {
      if (is_ready()) hear(caller);
    }
    for (const Descriptor& discovery_socket : discovery_sockets_) {
      if (is_ready()) answer_caller(discovery_socket, record_);
    }
    for (const Descriptor& listener : listeners_) {
      if (is_ready()) greet(listener);
    }
  }
}

bool AuthListener::make_room() {
  std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
  const auto is_crowded = [&] { return callers_.size() >= kMostCallers; };
  const Clock::time_point now = Clock::now();
  while (!callers_.empty() &&
         now - callers_.front().arrived_at > (is_crowded() ? kCrowdedLimit : kChallengeLimit)) {
    callers_.pop_front();
  }
  return !is_crowded();
}

void AuthListener::greet(const Descriptor& listener) {
  Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    if (errno == EMFILE || errno == ENFILE) std::this_thread::sleep_for(kBlockingSlice);
    return;
  }
  keep_from_children(socket.get());
  const Challenge challenge{.nonce = random_secret()};
  send(socket.get(), &challenge, sizeof challenge, MSG_NOSIGNAL);
  callers_.push_back({std::move(socket), Clock::now(), challenge});
}

void AuthListener::hear(Caller& caller) const {
  const Response& response = caller.response;
  const ssize_t size =
      recv(caller.socket.get(), reinterpret_cast<char*>(&caller.response) + caller.received,
           sizeof response - caller.received, 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  // What has yet to come of the magic is still the default, which is right.
  if (size <= 0 || response.magic != kControlMagic) return void(caller.socket = {});
  caller.received += size;
  if (caller.received < sizeof response) return;

  Descriptor socket = std::move(caller.socket);
  const auto proof = [&](Side side) {
    return proof_by(side, record_.token, caller.challenge, response);
  };
  const bool is_right = is_same(response.proof, proof(Side::kCaller));
  if (!is_right) callbacks_.on_wrong_token(SocketAddress::far_end_of(socket.get()).address());
  const AuthReply auth_reply{is_right ? proof(Side::kCoordinator) : Secret{}};
  send(socket.get(), &auth_reply, sizeof auth_reply, MSG_NOSIGNAL);
  if (is_right) callbacks_.on_admitted(std::move(socket));
}

}  // namespace plait
