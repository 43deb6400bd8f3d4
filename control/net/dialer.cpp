#include "control/net/dialer.h"

#include <poll.h>

#include <algorithm>
#include <system_error>

#include "control/env/external_launchers.h"
#include "control/net/discovery.h"
#include "control/net/network.h"
#include "control/net/token.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using Patience = Destination::Patience;

/// Time for the kernel to repeat a lost packet once.
constexpr auto kConnectLimit = 2500ms;
constexpr auto kLongestPause = 250ms;

bool means_no_route(int error) {
  return error == ENETUNREACH || error == EAFNOSUPPORT || error == EADDRNOTAVAIL || error == EINVAL;
}

}  // namespace

Destination Destination::of(const JobConfig& config, Patience patience) {
  const bool is_spread = config.node_count != 1;
  if (patience == Patience::kForServer && is_spread && is_on_kubernetes()) {
    patience = Patience::kForNetwork;
  }
  return {config.master_address, config.master_port, config.job_name,
          config.token.empty() && is_spread ? users_token() : config.token, patience};
}

std::string Destination::str() const {
  return port != 0 ? text("port {} on {}", port, host) : text("the job \"{}\"", job_name);
}

Dialer::Dialer(Destination destination) : destination_(std::move(destination)) {
  if (destination_.patience != Patience::kForNetwork) addresses_ = addresses_of(destination_.host);
}

Connection Dialer::advance(std::chrono::milliseconds limit) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
  const short event = stage_ == Stage::kConnecting ? POLLOUT : POLLIN;
  pollfd watched{socket_.get(), event, 0};
  if (poll(&watched, 1, std::clamp(left, 0ms, limit).count()) <= 0) {
    if (Clock::now() >= deadline_) stage_ == Stage::kResting ? begin_round() : hang_up(ETIMEDOUT);
  } else if (stage_ == Stage::kConnecting) {
    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    // A socket that calls a free port of its own machine may be given that port, and reach itself.
    const SocketAddress near = SocketAddress::near_end_of(socket_.get());
    if (near.port() == port_ && near.address() == addresses_[tried_ - 1]) error = ECONNREFUSED;
    error != 0 ? hang_up(error) : enter(Stage::kAwaitingChallenge, kChallengeLimit);
  } else if (stage_ == Stage::kAwaitingChallenge) {
    const bool is_whole = receive(&challenge_, sizeof challenge_);
    if (challenge_.magic != kControlMagic) {
      fail("what listens at {} is not a plait job", destination_);
    }
    if (is_whole) respond();
  } else if (receive(&auth_reply_, sizeof auth_reply_)) {
    return accept_auth_reply();
  }
  return {};
}

void Dialer::enter(Stage stage, Clock::duration limit) {
  stage_ = stage;
  deadline_ = Clock::now() + limit;
  received_ = 0;
}

void Dialer::begin_round() {
  tried_ = 0;
  has_route_ = is_busy_ = false;
  port_ = destination_.port;
  if (port_ == 0)
    port_ = discover(discovery_name(destination_.job_name)).value_or(DiscoveryRecord{}).port;
  if (destination_.patience == Patience::kForNetwork) {
    try {
      addresses_ = addresses_of(destination_.host);
    } catch (const Error&) {
      return enter(Stage::kResting, 1s);
    }
  }
  port_ != 0 ? call_next() : hang_up(ECONNREFUSED);
}

void Dialer::call_next() {
  const SocketAddress address(addresses_[tried_++], port_);
  socket_ = open_socket(address.family());
  if (!socket_ ||
      (connect(socket_.get(), address.get(), address.size()) < 0 && errno != EINPROGRESS)) {
    return hang_up(errno);
  }
  enter(Stage::kConnecting, kConnectLimit);
}

void Dialer::hang_up(int error) {
  socket_ = {};
  // On a busy machine either side may be too slow for the other, which is no reason to give up.
  is_busy_ |= stage_ > Stage::kConnecting || error == ETIMEDOUT;
  enter(Stage::kResting, pause_);
  has_route_ |= !means_no_route(error);
  if (port_ != 0 && tried_ < addresses_.size()) return call_next();
  if ((destination_.patience == Patience::kNone && !is_busy_) ||
      (destination_.patience == Patience::kForServer && !has_route_)) {
    fail<Unreachable>("cannot reach {}: {}", destination_, std::generic_category().message(error));
  }
  pause_ = std::min<std::chrono::milliseconds>(2 * pause_, kLongestPause);
}

bool Dialer::receive(void* message, size_t size) {
  const ssize_t got =
      recv(socket_.get(), static_cast<char*>(message) + received_, size - received_, 0);
  if (got > 0) return (received_ += got) == size;
  if (got == 0 || (errno != EAGAIN && errno != EINTR)) hang_up(got == 0 ? ECONNRESET : errno);
  return false;
}

void Dialer::respond() {
  enter(Stage::kAwaitingAuthReply, kChallengeLimit);
  token_ = destination_.token;
  if (token_.empty()) {
    const auto record = discover(discovery_name(JobAddress{addresses_[tried_ - 1], port_}));
    if (record && record->port == 0) return hang_up(ETIMEDOUT);
    if (record && (record->is_for_ranks || destination_.is_observer)) {
      token_ = record->token;
    } else if (destination_.is_observer) {
      token_ = token_in_environment();
      if (token_.empty()) token_ = users_token();
    }
  }
  response_.nonce = random_secret();
  response_.proof = proof_by(Side::kCaller, token_, challenge_, response_);
  send(socket_.get(), &response_, sizeof response_, MSG_NOSIGNAL);
}

Connection Dialer::accept_auth_reply() {
  if (is_same(auth_reply_.proof, proof_by(Side::kCoordinator, token_, challenge_, response_))) {
    const std::string near = SocketAddress::near_end_of(socket_.get()).address();
    return {std::move(socket_), near, addresses_[tried_ - 1], token_};
  }
  if (auth_reply_.proof != Secret{}) {
    fail("what listens at {} does not know this job's token, so it is not this job", destination_);
  }
  if (token_.empty()) {
    fail(
        "the job at {} admits only processes that have its token; choose another master port, or "
        "set {} to that token",
        destination_, kTokenVariable);
  }
  fail("the job at {} has another token; {}", destination_, token_advice());
}

}  // namespace plait
