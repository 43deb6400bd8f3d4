#include "transport/tcp/tcp_fabric.h"

// Boost 1.74's Asio uses std::exchange without including this.
#include <utility>

#include <fcntl.h>

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/udp.hpp>
#include <cstring>
#include <list>
#include <random>
#include <sstream>
#include <thread>

#include "control/system.h"
#include "core/error.h"

namespace plait {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kStagingBytes = 256 * 1024;
/// The most that one system call moves, so that one link does not keep the others waiting.
constexpr size_t kPiece = 1 << 20;

/// The first cell on a connection. The key is part of the receiver's address, which only the
/// members of the job are told, so a stray connection is dropped.
struct Greeting {
  uint64_t key;
  int64_t rank;
};

/// Asio leaves its sockets open in the programs that a rank starts.
template <class Socket>
void prepare(Socket& socket) {
  fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
  socket.non_blocking(true);
}

/// A socket, and the bytes between `first` and `last` that are on their way into or out of it.
struct Connection {
  struct alignas(kCell) Staging {
    std::byte bytes[kStagingBytes];
  };

  explicit Connection(tcp::socket socket) : socket(std::move(socket)) {}

  std::byte* at(size_t offset) const { return staging->bytes + offset; }

  void note(const error_code& error) {
    if (error && error != asio::error::would_block && error != asio::error::interrupted) {
      broken = true;
    }
  }

  /// Makes the event loop return when the socket is ready.
  void watch(tcp::socket::wait_type readiness) {
    if (broken || std::exchange(watched, true)) return;
    socket.async_wait(readiness, [this](const error_code&) { watched = false; });
  }

  tcp::socket socket;
  std::unique_ptr<Staging> staging = std::make_unique<Staging>();
  size_t first = 0, last = 0;
  bool broken = false, watched = false;
};

class TcpOutlet final : public Outlet {
 public:
  TcpOutlet(asio::io_context& events, const tcp::endpoint& peer, const Greeting& greeting)
      : events_(events), link_(tcp::socket(events, peer.protocol())) {
    prepare(link_.socket);
    link_.socket.set_option(tcp::no_delay(true));
    std::memcpy(link_.at(0), &greeting, sizeof greeting);
    link_.last = kCell;
    link_.watched = true;
    link_.socket.async_connect(peer, [this](const error_code& error) {
      link_.watched = false;
      link_.broken = error.failed();
      connected_ = true;
    });
  }

  std::span<std::byte> writable() override {
    return {link_.at(link_.last), kStagingBytes - link_.last};
  }
  void commit(size_t bytes) override { link_.last += bytes; }

  size_t write(std::span<const std::byte> bytes) override {
    const size_t sent = send(bytes.first(std::min(bytes.size(), kPiece)));
    // The kernel may stop anywhere. The rest of that cell is staged, where it keeps its alignment.
    if (const size_t part = sent % kCell; part != 0) {
      std::memcpy(link_.at(part), bytes.data() + sent, kCell - part);
      link_.first = part;
      link_.last = kCell;
    }
    return padded(sent);
  }

  bool flush() override {
    if (link_.last > 0) send({});
    return link_.last == 0;
  }

  bool is_broken() const override { return link_.broken; }
  void watch() { link_.watch(tcp::socket::wait_write); }

 private:
  /// Sends what is staged and then `extra`, and returns how much of `extra` went.
  size_t send(std::span<const std::byte> extra) {
    if (!connected_) {
      events_.restart();
      events_.poll();
    }
    if (!connected_ || link_.broken) return 0;
    const size_t staged = link_.last - link_.first;
    const std::array buffers{asio::const_buffer(link_.at(link_.first), staged),
                             asio::const_buffer(extra.data(), extra.size())};
    error_code error;
    const size_t sent = link_.socket.write_some(buffers, error);
    link_.note(error);
    if (sent < staged) {
      link_.first += sent;
      return 0;
    }
    link_.first = link_.last = 0;
    return sent - staged;
  }

  asio::io_context& events_;
  Connection link_;
  bool connected_ = false;
};

class TcpInlet final : public Inlet {
 public:
  explicit TcpInlet(tcp::socket socket) : link_(std::move(socket)) {}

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
  void watch() { link_.watch(tcp::socket::wait_read); }

 private:
  size_t staged() const { return link_.last - link_.first; }

  size_t receive(std::span<std::byte> room) {
    if (link_.broken) return 0;
    error_code error;
    const size_t size = link_.socket.read_some(asio::buffer(room.data(), room.size()), error);
    link_.note(error);
    return size;
  }

  Connection link_;
};

/// Connecting a UDP socket sends nothing; it only looks up the route.
asio::ip::address interface_towards(asio::io_context& events, const std::string& master) {
  asio::ip::address address = asio::ip::make_address(master);
  if (address.is_loopback()) return address;
  asio::ip::udp::socket probe(events);
  probe.connect({address, 1});
  return probe.local_endpoint().address();
}

class TcpFabric final : public Fabric {
 public:
  TcpFabric(int rank, int world_size, const std::string& master)
      : rank_(rank),
        acceptor_(events_, {interface_towards(events_, master), 0}),
        inlets_(world_size) {
    prepare(acceptor_);
    std::random_device random;
    key_ = uint64_t{random()} << 32 | random();
  }

  std::string address() const override {
    const tcp::endpoint own = acceptor_.local_endpoint();
    return text("tcp {} {} {}", own.address().to_string(), own.port(), key_);
  }

  Outlet& connect(const std::string& address) override {
    std::string kind, host;
    uint16_t port = 0;
    Greeting greeting{.rank = rank_};
    std::istringstream(address) >> kind >> host >> port >> greeting.key;
    const tcp::endpoint peer(asio::ip::make_address(host), port);
    return *outlets_.emplace_back(std::make_unique<TcpOutlet>(events_, peer, greeting));
  }

  Inlet* accept(int peer) override {
    while (!inlets_[peer]) {
      error_code error;
      tcp::socket socket = acceptor_.accept(error);
      if (error == asio::error::no_descriptors) fail("cannot accept a peer: {}", error.message());
      if (error) break;
      prepare(socket);
      callers_.push_back({std::move(socket)});
    }
    callers_.remove_if([&](Caller& caller) { return admit(caller); });
    return inlets_[peer].get();
  }

  void sleep(std::span<Outlet* const> full, std::span<Inlet* const> empty,
             std::chrono::microseconds limit) override {
    for (Outlet* outlet : full) static_cast<TcpOutlet*>(outlet)->watch();
    for (Inlet* inlet : empty) static_cast<TcpInlet*>(inlet)->watch();
    const Clock::time_point deadline = Clock::now() + limit;
    events_.restart();
    // With no socket to watch, the loop has no work and returns at once.
    if (events_.run_one_until(deadline) == 0) std::this_thread::sleep_until(deadline);
  }

 private:
  struct Caller {
    tcp::socket socket;
    std::array<std::byte, kCell> cell{};
    size_t size = 0;
  };

  /// Returns false if the caller's greeting is not complete yet.
  bool admit(Caller& caller) {
    error_code error;
    caller.size += caller.socket.read_some(asio::buffer(caller.cell) + caller.size, error);
    if (caller.size < kCell) return error && error != asio::error::would_block;
    Greeting greeting;
    std::memcpy(&greeting, caller.cell.data(), sizeof greeting);
    const int64_t peer = greeting.rank;
    if (greeting.key == key_ && peer >= 0 && peer < std::ssize(inlets_) && !inlets_[peer]) {
      inlets_[peer] = std::make_unique<TcpInlet>(std::move(caller.socket));
    }
    return true;
  }

  const int rank_;
  uint64_t key_ = 0;
  asio::io_context events_{1};
  tcp::acceptor acceptor_;
  std::list<Caller> callers_;
  std::vector<std::unique_ptr<TcpInlet>> inlets_;
  std::vector<std::unique_ptr<TcpOutlet>> outlets_;
};

}  // namespace

std::unique_ptr<Fabric> open_tcp_fabric(int rank, int world_size, const std::string& master) {
  try {
    return std::make_unique<TcpFabric>(rank, world_size, master);
  } catch (const boost::system::system_error& error) {
    fail("rank {} cannot listen for peers on the way to {}: {}", rank, master, error.what());
  }
}

}  // namespace plait
