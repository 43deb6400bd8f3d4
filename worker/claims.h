#pragma once

// Small, fixed-size facts that ranks tell each other. They are not part of a trace.

#include <type_traits>

#include "worker/worker.h"

namespace plait {

/// Fills `all`, an equal part for each rank of `group`, whose part for this rank is already set.
void gather_bytes(Worker& worker, const char* op, const Placement& group, std::span<std::byte> all);
void tell_bytes(Worker& worker, const char* op, int teller, std::span<const int> listeners,
                std::span<std::byte> bytes);

/// Every rank's claim, in the order of `group`, which holds this rank. Each pair swaps a message,
/// so one that was sent earlier and never received is found here.
template <class Claim>
requires std::is_trivially_copyable_v<Claim> std::vector<Claim> gather_claims(
    Worker& worker, const char* op, const Placement& group, const Claim& mine) {
  std::vector<Claim> all(group.size(), mine);
  gather_bytes(worker, op, group, std::as_writable_bytes(std::span(all)));
  return all;
}

/// Gives the teller's `claim` to the listeners. Any other rank returns at once.
template <class Claim>
requires std::is_trivially_copyable_v<Claim>
void tell(Worker& worker, const char* op, int teller, std::span<const int> listeners,
          Claim& claim) {
  tell_bytes(worker, op, teller, listeners, std::as_writable_bytes(std::span(&claim, 1)));
}

/// Whether `mine` is true on any rank of the job. It takes a logarithmic number of rounds, and a
/// report calls it a `kind`.
bool is_true_on_any_rank(Worker& worker, const char* op, const char* kind, bool mine);

/// The ranks of the job that are not in `placement`.
std::vector<int> ranks_outside(const Worker& worker, const Placement& placement);

/// Gives the `claim` of the placement's first rank to the ranks outside it.
template <class Claim>
void tell_outsiders(Worker& worker, const char* op, const Placement& placement, Claim& claim) {
  tell(worker, op, placement.ranks()[0], ranks_outside(worker, placement), claim);
}

/// Text of a bounded length, to go in a claim.
class Words {
 public:
  Words() = default;
  /// A longer text is cut between two characters of UTF-8.
  explicit Words(std::string_view text);
  std::string str() const { return letters_; }

 private:
  char letters_[232] = {};
};

/// A row for each different entry, with the ranks that gave it.
std::string table_by_rank(std::span<const int> ranks, std::span<const std::string> entries);

}  // namespace plait
