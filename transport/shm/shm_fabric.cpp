#include "transport/shm/shm_fabric.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <random>

#include "core/error.h"
#include "transport/shm/segment.h"

namespace plait {
namespace {

constexpr size_t kPage = 4096;
/// A link moves this much at a time, so that the reader starts while the writer goes on.
constexpr size_t kPiece = 64 * 1024;

/// A rank's rings together stay within 8 MiB, up to 64 peers.
size_t ring_capacity(int world_size) {
  constexpr size_t kBudget = 8 << 20;
  return std::clamp<size_t>(std::bit_floor(kBudget / world_size), 2 * kPiece, 1 << 20);
}

/// The one word that a rank sleeps on, whichever of its links it waits for. The futex is called
/// directly because `std::atomic::wait` does not work between processes.
class Doorbell {
 public:
  uint32_t rings() const { return rings_.load(); }

  void ring() {
    ++rings_;
    syscall(SYS_futex, &rings_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  /// Returns at once if it has been rung since `rings()` gave `seen`.
  void await(uint32_t seen, std::chrono::microseconds limit) {
    const timespec time{limit.count() / 1'000'000, limit.count() % 1'000'000 * 1000};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &time, nullptr, 0);
  }

 private:
  std::atomic<uint32_t> rings_;
};

/// The first page of a ring. Only the writer moves `written`, and only after the copy, so a reader
/// never sees half a cell, even if the writer is killed.
///
/// A sleeper sets its flag and then looks at the other's count; the other sets its count and then
/// looks at the flag. All four are sequentially consistent, so one of the two notices.
struct RingState {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;
  alignas(128) std::atomic<bool> reader_asleep;
  alignas(128) std::atomic<bool> writer_asleep;
};

class Ring {
 public:
  explicit Ring(const Descriptor& memory) : segment_(memory) {}

  RingState& state() const { return segment_.as<RingState>(); }
  size_t capacity() const { return segment_.bytes().size() - kPage; }
  /// Up to `size` bytes from `position`, without wrapping around.
  std::span<std::byte> piece(uint64_t position, size_t size) const {
    const size_t offset = position & (capacity() - 1);
    return segment_.bytes().subspan(kPage + offset, std::min({size, capacity() - offset, kPiece}));
  }

 private:
  Segment segment_;
};

bool take_flag(std::atomic<bool>& flag) { return flag.load() && flag.exchange(false); }

class ShmOutlet final : public Outlet {
 public:
  /// Without a `socket`, the peer has gone.
  ShmOutlet(const Descriptor& memory, Descriptor socket)
      : ring_(memory), socket_(std::move(socket)), broken_(!socket_) {}

  std::span<std::byte> writable() override {
    if (broken_) return {};
    if (room() < kPiece) known_read_ = ring_.state().read.load();
    return ring_.piece(committed_, room());
  }
  void commit(size_t bytes) override { committed_ += bytes; }

  size_t write(std::span<const std::byte> bytes) override {
    const std::span<std::byte> space = writable();
    const size_t size = std::min(space.size(), bytes.size());
    std::copy_n(bytes.data(), size, space.data());
    commit(size);
    return size;
  }

  bool flush() override {
    if (published_ == committed_) return true;
    ring_.state().written.store(published_ = committed_);
    if (take_flag(ring_.state().reader_asleep)) wake_reader();
    return true;
  }

  bool is_broken() const override { return broken_; }

  /// Returns false if there is room after all.
  bool prepare_to_sleep() {
    ring_.state().writer_asleep.store(true);
    return writable().empty();
  }
  void finish_sleep() { ring_.state().writer_asleep.store(false, std::memory_order_relaxed); }

 private:
  size_t room() const { return ring_.capacity() - (committed_ - known_read_); }

  void wake_reader() {
    if (!doorbell_) {
      // The reader sent its doorbell before it first slept on this ring.
      const std::optional<Parcel> parcel = receive_parcel(socket_);
      if (!parcel || parcel->memories.size() != 1) return;
      doorbell_.emplace(parcel->memories.front());
      socket_ = {};
    }
    doorbell_->as<Doorbell>().ring();
  }

  Ring ring_;
  Descriptor socket_;
  const bool broken_;
  std::optional<Segment> doorbell_;
  uint64_t committed_ = 0, published_ = 0, known_read_ = 0;
};

class ShmInlet final : public Inlet {
 public:
  ShmInlet(const Descriptor& memory, const Descriptor& doorbell)
      : ring_(memory), doorbell_(doorbell) {}

  std::span<const std::byte> readable() override {
    if (known_written_ == consumed_) known_written_ = ring_.state().written.load();
    return ring_.piece(consumed_, known_written_ - consumed_);
  }

  void consume(size_t bytes) override {
    consumed_ += bytes;
    // Room goes back in pieces, so that a small message costs the writer no cache miss.
    if (consumed_ - released_ < kPiece / 2) return;
    ring_.state().read.store(released_ = consumed_);
    if (take_flag(ring_.state().writer_asleep)) doorbell_.as<Doorbell>().ring();
  }

  size_t read(std::span<std::byte> bytes) override {
    const std::span<const std::byte> arrived = readable();
    const size_t size = std::min(arrived.size(), bytes.size());
    std::copy_n(arrived.data(), size, bytes.data());
    consume(size);
    return size;
  }

  bool is_broken() const override { return false; }

  /// Returns false if something has arrived after all.
  bool prepare_to_sleep() {
    ring_.state().reader_asleep.store(true);
    return readable().empty();
  }
  void finish_sleep() { ring_.state().reader_asleep.store(false, std::memory_order_relaxed); }

 private:
  Ring ring_;
  Segment doorbell_;
  uint64_t consumed_ = 0, released_ = 0, known_written_ = 0;
};

/// Anyone on the machine can reach an abstract socket, so each end asks who the other is.
bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Descriptor unix_socket(int flags) {
  return Descriptor(
      checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0), "open a Unix socket"));
}

class ShmFabric final : public Fabric {
 public:
  ShmFabric(int rank, int world_size) : rank_(rank), inlets_(world_size) {
    std::random_device random;
    address_ = text("shm plait-rank-{}-{:08x}{:08x}", rank, random(), random());
    const AbstractName name(address_);
    checked(bind(listener_.get(), name.address(), name.size), "name a Unix socket");
    checked(listen(listener_.get(), SOMAXCONN), "listen on a Unix socket");
  }

  std::string address() const override { return address_; }

  Outlet& connect(const std::string& address) override {
    const Descriptor ring = Segment::create(kPage + ring_capacity(std::ssize(inlets_)));
    Descriptor socket = unix_socket(0);
    const AbstractName name(address);
    if (TEMP_FAILURE_RETRY(::connect(socket.get(), name.address(), name.size)) < 0 ||
        !is_same_user(socket) ||
        !send_parcel(socket, rank_, {ring.get(), doorbell_memory_.get()})) {
      socket = {};
    }
    return *outlets_.emplace_back(std::make_unique<ShmOutlet>(ring, std::move(socket)));
  }

  Inlet* accept(int peer) override {
    while (!inlets_[peer]) {
      Descriptor caller(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!caller && (errno == EMFILE || errno == ENFILE)) checked(-1, "accept a connection");
      if (!caller) break;
      if (is_same_user(caller)) callers_.push_back(std::move(caller));
    }
    std::erase_if(callers_, [&](const Descriptor& caller) { return admit(caller); });
    return inlets_[peer].get();
  }

  void sleep(std::span<Outlet* const> full, std::span<Inlet* const> empty,
             std::chrono::microseconds limit) override {
    Doorbell& doorbell = doorbell_.as<Doorbell>();
    const uint32_t seen = doorbell.rings();
    bool idle = true;
    for (Outlet* outlet : full) idle &= static_cast<ShmOutlet*>(outlet)->prepare_to_sleep();
    for (Inlet* inlet : empty) idle &= static_cast<ShmInlet*>(inlet)->prepare_to_sleep();
    if (idle) doorbell.await(seen, limit);
    for (Outlet* outlet : full) static_cast<ShmOutlet*>(outlet)->finish_sleep();
    for (Inlet* inlet : empty) static_cast<ShmInlet*>(inlet)->finish_sleep();
  }

 private:
  /// Returns false if the caller has not spoken yet.
  bool admit(const Descriptor& caller) {
    const std::optional<Parcel> parcel = receive_parcel(caller);
    if (!parcel) return false;
    const int peer = parcel->rank;
    if (parcel->memories.size() == 2 && peer >= 0 && peer < std::ssize(inlets_) && !inlets_[peer]) {
      inlets_[peer] = std::make_unique<ShmInlet>(parcel->memories[0], parcel->memories[1]);
      send_parcel(caller, rank_, {doorbell_memory_.get()});
    }
    return true;
  }

  const int rank_;
  std::string address_;
  const Descriptor listener_ = unix_socket(SOCK_NONBLOCK);
  const Descriptor doorbell_memory_ = Segment::create(kPage);
  const Segment doorbell_{doorbell_memory_};
  std::vector<Descriptor> callers_;
  std::vector<std::unique_ptr<ShmInlet>> inlets_;
  std::vector<std::unique_ptr<ShmOutlet>> outlets_;
};

}  // namespace

std::unique_ptr<Fabric> open_shm_fabric(int rank, int world_size) {
  return std::make_unique<ShmFabric>(rank, world_size);
}

}  // namespace plait
