#include "transport/shm/single_copy.h"

#include <sys/uio.h>

#include <utility>

namespace plait {
namespace {

/// Below this, the system call and the wait for the reader cost more than a second copy.
constexpr size_t kSmallestOffer = 64 << 10;
/// A staged piece stays in the second-level cache. A direct one ends only to give other links a
/// turn.
constexpr size_t kStagedPiece = 128 << 10, kDirectPiece = 4 << 20;

constexpr std::byte kProbe{0x5a};

bool copy_from(pid_t process, const std::byte* from, std::span<std::byte> to) {
  const iovec here{to.data(), to.size()}, there{const_cast<std::byte*>(from), to.size()};
  return process_vm_readv(process, &here, 1, &there, 1, 0) == std::ssize(to);
}

}  // namespace

SingleCopyWriter::SingleCopyWriter(SingleCopyState& state) : state_(state) { state.end = &kProbe; }

bool SingleCopyWriter::suits(std::span<const std::byte> bytes) const {
  return bytes.size() >= kSmallestOffer && state_.can_read.load();
}

void SingleCopyWriter::offer(std::span<const std::byte> bytes) {
  state_.end.store(bytes.data() + bytes.size());
  state_.offered.store(offered_ += bytes.size());
}

size_t SingleCopyWriter::collect() {
  // In this order, since a reader's count is final once it has given up.
  const bool is_refused = !state_.can_read.load();
  const uint64_t taken = state_.taken.load();
  if (is_refused) offered_ = taken;
  return taken - std::exchange(collected_, taken);
}

SingleCopyReader::SingleCopyReader(SingleCopyState& state, const Descriptor& socket)
    : state_(state), staging_(kStagedPiece) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return;
  writer_ = peer.pid;
  std::byte seen{};
  state.can_read = copy_from(writer_, state.end, {&seen, 1}) && seen == kProbe;
}

size_t SingleCopyReader::fetch(std::span<std::byte> bytes) const {
  const size_t left = state_.offered.load() - taken_, size = std::min(left, bytes.size());
  if (copy_from(writer_, state_.end.load() - left, bytes.first(size)) && !state_.is_withdrawn) {
    return size;
  }
  // The writer may have changed its user, or offered memory that a driver maps. One that has failed
  // is for the job to report, while this rank waits.
  state_.can_read = false;
  return 0;
}

size_t SingleCopyReader::read(std::span<std::byte> bytes) {
  const size_t size = fetch(bytes.first(std::min(bytes.size(), kDirectPiece)));
  state_.taken.store(taken_ += size);
  return size;
}

std::span<const std::byte> SingleCopyReader::stage() {
  if (staged_.empty()) staged_ = {staging_.at(0), fetch({staging_.at(0), staging_.size()})};
  return staged_;
}

void SingleCopyReader::consume(size_t bytes) {
  staged_ = staged_.subspan(bytes);
  state_.taken.store(taken_ += bytes);
}

}  // namespace plait
