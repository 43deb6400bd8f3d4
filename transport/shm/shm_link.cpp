#include "transport/shm/shm_link.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "transport/shm/segment.h"
#include "transport/shm/single_copy.h"

namespace plait {
namespace {

constexpr size_t kPage = 4096;
/// A link moves this much at a time, so that the reader starts while the writer goes on.
constexpr size_t kPiece = 64 * 1024;

/// A rank's rings together stay within 8 MiB, up to 64 peers.
size_t ring_capacity(int ranks) {
  constexpr size_t kBudget = 8 << 20;
  return std::clamp<size_t>(std::bit_floor(kBudget / ranks), 2 * kPiece, 1 << 20);
}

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
  SingleCopyState offer;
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

/// A line of a ring was last in the other core's cache. A small message would wait for one such
/// miss after another, so they are all started at once.
void prefetch(std::span<const std::byte> bytes) {
  for (size_t at = 0; at < std::min(bytes.size(), 2 * kPage); at += kCell) {
    __builtin_prefetch(&bytes[at]);
  }
}

/// The same for the writer, which has to own the lines.
void prefetch_to_write(std::span<std::byte> bytes) {
  for (size_t at = 0; at < std::min(bytes.size(), 2 * kPage); at += kCell) {
#if defined(__x86_64__)
    // Without a flag the compiler would emit a prefetch for reading. Older CPUs ignore this one.
    asm("prefetchw %0" : : "m"(bytes[at]));
#else
    __builtin_prefetch(&bytes[at], 1);
#endif
  }
}

class ShmSender final : public Sender {
 public:
  ShmSender(const Descriptor& memory, Descriptor socket, const WakeupFd& own)
      : ring_(memory),
        writer_(ring_.state().offer),
        socket_(std::move(socket)),
        broken_(!send_descriptors(socket_, {memory.get(), own.descriptor()})) {}

  std::span<std::byte> writable() override {
    if (broken_) return {};
    if (room() < kPiece) known_read_ = ring_.state().read.load();
    return ring_.piece(committed_, room());
  }
  void commit(size_t bytes) override { committed_ += bytes; }

  size_t offer(std::span<const std::byte> bytes) override {
    if (writer_.is_offering()) {
      if (const size_t taken = writer_.collect(); taken > 0 || writer_.is_offering()) return taken;
    }
    if (!writer_.suits(bytes)) return write(bytes);
    flush();  // The reader turns to an offer when it finds the ring empty.
    writer_.offer(bytes);
    if (take_flag(ring_.state().reader_asleep)) wake_reader();
    return 0;
  }
  void withdraw() override { writer_.withdraw(); }

  bool flush() override {
    if (published_ == committed_) return true;
    const size_t size = committed_ - std::exchange(published_, committed_);
    ring_.state().written.store(committed_);
    if (take_flag(ring_.state().reader_asleep)) wake_reader();
    // The next message is likely as long, and the answer to this one is not here yet.
    prefetch_to_write(ring_.piece(committed_, std::min(size, room())));
    return true;
  }

  bool is_broken() const override { return broken_; }

  bool prepare_to_sleep(std::vector<pollfd>&) override {
    ring_.state().writer_asleep.store(true);
    return writer_.is_offering() ? !writer_.has_news() : writable().empty();
  }
  void finish_sleep() override {
    ring_.state().writer_asleep.store(false, std::memory_order_relaxed);
  }

 private:
  size_t room() const { return ring_.capacity() - (committed_ - known_read_); }

  void wake_reader() {
    if (!wakeup_fd_) {
      // The reader sent its wake-up fd before it first slept on this ring.
      std::optional<Descriptors> descriptors = receive_descriptors(socket_);
      if (!descriptors || descriptors->size() != 1) return;
      wakeup_fd_.emplace(std::move(descriptors->front()));
      socket_ = {};
    }
    wakeup_fd_->notify();
  }

  Ring ring_;
  SingleCopyWriter writer_;
  Descriptor socket_;
  const bool broken_;
  std::optional<WakeupFd> wakeup_fd_;
  uint64_t committed_ = 0, published_ = 0, known_read_ = 0;
};

class ShmReceiver final : public Receiver {
 public:
  ShmReceiver(Descriptor socket, const WakeupFd& own) : socket_(std::move(socket)), own_(own) {}

  std::span<const std::byte> readable() override {
    if (!ring_ && !take_ring()) return {};
    if (!is_offer_next()) return ring_->piece(consumed_, known_written_ - consumed_);
    const std::span<const std::byte> staged = reader_->stage();
    if (staged.empty()) wake_writer();  // It has to send the rest through the ring.
    return staged;
  }

  void consume(size_t bytes) override {
    if (reader_->is_staging()) {
      reader_->consume(bytes);
      return wake_writer();
    }
    consumed_ += bytes;
    // Room goes back in pieces, so that a small message costs the writer no cache miss.
    if (consumed_ - released_ < kPiece / 2) return;
    ring_->state().read.store(released_ = consumed_);
    wake_writer();
  }

  size_t read(std::span<std::byte> bytes) override {
    if (ring_ && is_offer_next() && !reader_->is_staging()) {
      const size_t size = reader_->read(bytes);
      wake_writer();
      return size;
    }
    return Receiver::read(bytes);
  }

  bool is_broken() const override { return !ring_ && !socket_; }

  bool prepare_to_sleep(std::vector<pollfd>& watched) override {
    if (!ring_) {
      watched.push_back({socket_.get(), POLLIN, 0});
      return true;
    }
    ring_->state().reader_asleep.store(true);
    return readable().empty();
  }
  void finish_sleep() override {
    if (ring_) ring_->state().reader_asleep.store(false, std::memory_order_relaxed);
  }

 private:
  /// Also looks for news in the ring.
  bool is_offer_next() {
    if (known_written_ != consumed_) return false;
    // In this order, since all that precedes an offer is published before it.
    const bool has_offer = reader_->has_offer();
    known_written_ = ring_->state().written.load();
    prefetch(ring_->piece(consumed_, known_written_ - consumed_));
    return has_offer && known_written_ == consumed_;
  }

  void wake_writer() {
    if (take_flag(ring_->state().writer_asleep)) wakeup_fd_->notify();
  }

  bool take_ring() {
    std::optional<Descriptors> descriptors = socket_ ? receive_descriptors(socket_) : std::nullopt;
    if (!descriptors) return false;
    const Descriptor socket = std::move(socket_);
    if (descriptors->size() != 2) return false;
    ring_.emplace(descriptors->front());
    reader_.emplace(ring_->state().offer, socket);
    wakeup_fd_.emplace(std::move(descriptors->back()));
    send_descriptors(socket, {own_.descriptor()});
    return true;
  }

  Descriptor socket_;
  const WakeupFd& own_;
  std::optional<Ring> ring_;
  std::optional<SingleCopyReader> reader_;
  std::optional<WakeupFd> wakeup_fd_;
  uint64_t consumed_ = 0, released_ = 0, known_written_ = 0;
};

}  // namespace

std::unique_ptr<Sender> open_shm_sender(Descriptor socket, const WakeupFd& own, int ranks) {
  const Descriptor memory = Segment::create(kPage + ring_capacity(ranks));
  return std::make_unique<ShmSender>(memory, std::move(socket), own);
}

std::unique_ptr<Receiver> open_shm_receiver(Descriptor socket, const WakeupFd& own) {
  return std::make_unique<ShmReceiver>(std::move(socket), own);
}

}  // namespace plait
