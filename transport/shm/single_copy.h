#pragma once

// Single-copy (CMA) transfers. A long message need not pass through a ring: its writer offers the
// memory, and the reader copies from there with process_vm_readv. Where the system forbids that
// call, nothing is offered. If it fails later, the rest of that offer and all further messages take
// the ring.

#include <atomic>
#include <span>

#include "control/system.h"
#include "transport/fabric.h"

namespace plait {

/// It lies in shared memory. The counts are of all offers so far.
struct SingleCopyState {
  /// Where the offer ends in the writer's memory. Before the first, a byte there to try reading.
  alignas(128) std::atomic<const std::byte*> end;
  std::atomic<uint64_t> offered;
  std::atomic<bool> is_withdrawn;
  alignas(128) std::atomic<uint64_t> taken;
  std::atomic<bool> can_read;
};

class SingleCopyWriter {
 public:
  explicit SingleCopyWriter(SingleCopyState& state);

  bool suits(std::span<const std::byte> bytes) const;
  /// The memory must stay as it is until `collect` has counted all of it, or until `withdraw`.
  void offer(std::span<const std::byte> bytes);
  bool is_offering() const { return collected_ != offered_; }
  bool has_news() const { return state_.taken.load() != collected_ || !state_.can_read.load(); }
  /// The bytes that the reader has taken since the last call. The offer ends if it can take no
  /// more.
  size_t collect();
  /// The reader takes no more, and drops what it is copying.
  void withdraw() { state_.is_withdrawn.store(true); }

 private:
  SingleCopyState& state_;
  uint64_t offered_ = 0, collected_ = 0;
};

class SingleCopyReader {
 public:
  /// `socket` is connected to the writer.
  SingleCopyReader(SingleCopyState& state, const Descriptor& socket);

  bool has_offer() const { return state_.offered.load() != taken_ && state_.can_read.load(); }
  /// Fills a prefix of `bytes`, and returns its size. That is zero if the memory cannot be read.
  size_t read(std::span<std::byte> bytes);

  /// The next piece, for a reader that does more than copy it.
  std::span<const std::byte> stage();
  bool is_staging() const { return !staged_.empty(); }
  void consume(size_t bytes);

 private:
  size_t fetch(std::span<std::byte> bytes) const;

  SingleCopyState& state_;
  pid_t writer_ = 0;
  uint64_t taken_ = 0;
  Staging staging_;
  std::span<const std::byte> staged_;
};

}  // namespace plait
