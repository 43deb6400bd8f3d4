#pragma once

// A long message need not pass through a ring: its writer lends the memory, and the reader copies
// from there with process_vm_readv. Where the system forbids that call, nothing is lent. If it
// fails later, the rest of that loan and all further messages take the ring.

#include <atomic>
#include <span>

#include "control/system.h"
#include "transport/fabric.h"

namespace plait {

/// It lies in shared memory. The counts are of all loans so far.
struct LoanState {
  /// Where the loan ends in the writer's memory. Before the first, a byte there to try reading.
  alignas(128) std::atomic<const std::byte*> end;
  std::atomic<uint64_t> lent;
  std::atomic<bool> is_recalled;
  alignas(128) std::atomic<uint64_t> taken;
  std::atomic<bool> can_borrow;
};

class Lender {
 public:
  explicit Lender(LoanState& state);

  bool suits(std::span<const std::byte> bytes) const;
  /// The memory must stay as it is until `collect` has counted all of it, or until `recall`.
  void lend(std::span<const std::byte> bytes);
  bool is_lending() const { return collected_ != lent_; }
  bool has_news() const { return state_.taken.load() != collected_ || !state_.can_borrow.load(); }
  /// The bytes that the reader has taken since the last call. The loan ends if it can take no more.
  size_t collect();
  /// The reader takes no more, and drops what it is copying.
  void recall() { state_.is_recalled.store(true); }

 private:
  LoanState& state_;
  uint64_t lent_ = 0, collected_ = 0;
};

class Borrower {
 public:
  /// `socket` is connected to the writer.
  Borrower(LoanState& state, const Descriptor& socket);

  bool has_loan() const { return state_.lent.load() != taken_ && state_.can_borrow.load(); }
  /// Fills a prefix of `bytes`, and returns its size. That is zero if the memory cannot be read.
  size_t read(std::span<std::byte> bytes);

  /// The next piece, for a reader that does more than copy it.
  std::span<const std::byte> stage();
  bool is_staging() const { return !staged_.empty(); }
  void consume(size_t bytes);

 private:
  size_t fetch(std::span<std::byte> bytes) const;

  LoanState& state_;
  pid_t writer_ = 0;
  uint64_t taken_ = 0;
  Staging staging_;
  std::span<const std::byte> staged_;
};

}  // namespace plait
