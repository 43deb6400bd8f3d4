#include "transport/tcp/tcp_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace plait {
namespace {

/// What has been received is added up while it is still in the core's own cache.
constexpr size_t kStagingBytes = 256 * 1024;
/// The most that one system call moves. A rank that sent more at a time than it adds up would run
/// ahead, until the kernel's buffers had outgrown the cache.
constexpr size_t kPiece = kStagingBytes;

/// A socket, and the bytes between `first` and `last` that are on their way into or out of it.
struct Connection {
  explicit Connection(Descriptor connected) : socket(std::move(connected)) {}

  std::byte* at(size_t offset) const { return staging.at(offset); }

  /// The bytes that a system call moved, given its result.
  size_t count(ssize_t result) {
    if (result > 0) return result;
    if (result == 0 || (errno != EAGAIN && errno != EINTR)) broken = true;
    return 0;
  }

  bool watch(std::vector<pollfd>& watched, short readiness) const {
    if (!broken) watched.push_back({socket.get(), readiness, 0});
    return true;
  }

  Descriptor socket;
  Staging staging{kStagingBytes};
  size_t first = 0, last = 0;
  bool broken = false;
};

class TcpSender final : public Sender {
 public:
  explicit TcpSender(Connection link) : link_(std::move(link)) {}

  std::span<std::byte> writable() override {
    return {link_.at(link_.last), kStagingBytes - link_.last};
  }
  void commit(size_t bytes) override { link_.last += bytes; }

  size_t write(std::span<const std::byte> bytes) override {
    const size_t sent = transmit(bytes.first(std::min(bytes.size(), kPiece)));
    // The kernel may stop anywhere. The rest of that cell is staged, where it keeps its alignment.
    if (const size_t part = sent % kCell; part != 0) {
      std::memcpy(link_.at(part), bytes.data() + sent, kCell - part);
      link_.first = part;
      link_.last = kCell;
    }
    return padded(sent);
  }

  bool flush() override {
    if (link_.last > 0) transmit({});
    return link_.last == 0;
  }

  bool is_broken() const override { return link_.broken; }
  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    return link_.watch(watched, POLLOUT);
  }

 private:
  /// Sends what is staged and then `extra`, and returns how much of `extra` went.
  size_t transmit(std::span<const std::byte> extra) {
    if (link_.broken) return 0;
    const size_t staged = link_.last - link_.first;
    std::array parts{iovec{link_.at(link_.first), staged},
                     iovec{const_cast<std::byte*>(extra.data()), extra.size()}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const size_t sent = link_.count(sendmsg(link_.socket.get(), &message, MSG_NOSIGNAL));
    if (sent < staged) {
      link_.first += sent;
      return 0;
    }
    link_.first = link_.last = 0;
    return sent - staged;
  }

  Connection link_;
};

class TcpReceiver final : public Receiver {
 public:
  explicit TcpReceiver(Connection link) : link_(std::move(link)) {}

  std::span<const std::byte> readable() override {
    if (staged() < kCell) {
      std::memmove(link_.at(0), link_.at(link_.first), staged());
      link_.last = staged();
      link_.first = 0;
      link_.last += receive({link_.at(link_.last), kStagingBytes - link_.last});
    }
    return {link_.at(link_.first), whole_cells(staged())};
  }
  void consume(size_t bytes) override { link_.first += bytes; }

  size_t read(std::span<std::byte> bytes) override {
    const size_t copied = std::min(staged(), bytes.size());
    std::memcpy(bytes.data(), link_.at(link_.first), copied);
    if (copied >= kCell) {
      consume(whole_cells(copied));
      return whole_cells(copied);
    }
    // Less than a cell is staged. The kernel adds to it in place, and a last part of a cell is
    // staged again.
    const size_t size =
        copied + receive(bytes.subspan(copied, std::min(bytes.size() - copied, kPiece)));
    link_.first = 0;
    link_.last = size % kCell;
    std::memcpy(link_.at(0), bytes.data() + whole_cells(size), link_.last);
    return whole_cells(size);
  }

  bool is_broken() const override { return link_.broken; }
  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    return link_.watch(watched, POLLIN);
  }

 private:
  size_t staged() const { return link_.last - link_.first; }

  size_t receive(std::span<std::byte> room) {
    if (link_.broken) return 0;
    return link_.count(recv(link_.socket.get(), room.data(), room.size(), 0));
  }

  Connection link_;
};

}  // namespace

void set_up_tcp(const Descriptor& socket, double patience_seconds) {
  const auto set = [&](int level, int option, int value) {
    checked(setsockopt(socket.get(), level, option, &value, sizeof value), "set up a TCP socket");
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // The other kernel answers these probes, whatever its rank is doing. TCP_USER_TIMEOUT would
  // also end a connection whose reader is only slow.
  constexpr int kProbes = 4;
  const int pause = static_cast<int>(std::clamp(patience_seconds / (kProbes + 1), 1.0, 3600.0));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, pause);
  set(IPPROTO_TCP, TCP_KEEPINTVL, pause);
  set(IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

std::unique_ptr<Sender> open_tcp_sender(Descriptor socket) {
  return std::make_unique<TcpSender>(Connection(std::move(socket)));
}

std::unique_ptr<Receiver> open_tcp_receiver(Descriptor socket) {
  return std::make_unique<TcpReceiver>(Connection(std::move(socket)));
}

}  // namespace plait
