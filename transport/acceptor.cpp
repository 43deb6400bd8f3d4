#include "transport/acceptor.h"

#include <csignal>

#include "core/error.h"
#include "transport/sockets.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

/// A caller keeps its place for this long, however many come after it.
constexpr auto kGrace = 100ms;

}  // namespace

Acceptor::Acceptor(std::vector<Descriptor> listeners, HandshakeParams params, int world_size,
                   const WakeupFd& arrivals, Clock::duration patience)
    : listeners_(std::move(listeners)),
      params_(std::move(params)),
      patience_(patience),
      arrivals_(arrivals),
      admitted_(world_size),
      thread_([this] {
        // A signal is for the rank's own thread, whose wait it should end.
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        try {
          serve();
        } catch (const std::exception& error) {
          note_trouble(error.what());
        }
      }) {}

Acceptor::~Acceptor() {
  closing_.notify();
  thread_.join();
}

Descriptor Acceptor::take(int peer) {
  const std::lock_guard lock(mutex_);
  if (!admitted_[peer] && !trouble_.empty()) fail("{}", trouble_);
  return std::move(admitted_[peer]);
}

void Acceptor::serve() {
  std::vector<pollfd> watched;
  while (true) {
    const Clock::time_point now = Clock::now();
    const bool is_open = opening() <= now;
    Clock::time_point deadline = is_open ? now + 1h : opening();
    if (!callers_.empty()) deadline = std::min(deadline, callers_.front().since + patience_);
    watched = {closing_.watched()};
    for (const Descriptor& listener : listeners_) {
      watched.push_back({is_open ? listener.get() : -1, POLLIN, 0});
    }
    for (const Caller& caller : callers_) watched.push_back({caller.socket.get(), POLLIN, 0});
    await(watched, deadline - now);
    if (watched[0].revents != 0) return;

    for (size_t i = 0; i < callers_.size(); ++i) {
      if (watched[1 + listeners_.size() + i].revents != 0) advance_handshake(callers_[i]);
    }
    std::erase_if(callers_, [&, later = Clock::now()](const Caller& caller) {
      return !caller.socket || caller.since + patience_ <= later;
    });
    for (size_t i = 0; i < listeners_.size(); ++i) {
      if (watched[1 + i].revents != 0) answer(listeners_[i]);
    }
  }
}

Clock::time_point Acceptor::opening() const {
  if (callers_.size() < kMostCallers) return paused_until_;
  return std::max(paused_until_, callers_.front().since + kGrace);
}

void Acceptor::answer(const Descriptor& listener) {
  // Only so many at a time, so that a flood does not keep the others from being heard.
  for (size_t count = 0; count < kMostCallers && opening() <= Clock::now(); ++count) {
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
      if (callers_.empty()) {
        note_trouble("cannot accept a connection: too many open files; raise `ulimit -n`");
      } else if (callers_.front().since + kGrace <= Clock::now()) {
        callers_.pop_front();
        continue;
      }
      paused_until_ = Clock::now() + kGrace;
      return;
    }
    note_trouble("");
    if (is_local(socket) && !is_same_user(socket)) continue;
    Caller caller{std::move(socket), Handshake::as_listener(params_, random_secret()),
                  Clock::now()};
    advance_handshake(caller);
    if (!caller.socket) continue;
    if (callers_.size() == kMostCallers) callers_.pop_front();
    callers_.push_back(std::move(caller));
  }
}

void Acceptor::advance_handshake(Caller& caller) {
  const Outcome outcome = drive_handshake(caller.handshake, caller.socket.get());
  if (outcome == Outcome::kPending) return;
  Descriptor socket = std::move(caller.socket);
  const uint32_t peer = caller.handshake.caller();
  const std::lock_guard lock(mutex_);
  if (outcome == Outcome::kRefused || peer >= admitted_.size() || admitted_[peer]) return;
  admitted_[peer] = std::move(socket);
  arrivals_.notify();
}

void Acceptor::note_trouble(const std::string& trouble) {
  const std::lock_guard lock(mutex_);
  trouble_ = trouble;
  if (!trouble.empty()) arrivals_.notify();
}

}  // namespace plait
