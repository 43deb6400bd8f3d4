#pragma once

// Collectives of small, trivially copyable values (PODs). `comm.trace` does not list them.

#include <type_traits>

#include "worker/worker.h"

namespace plait {

/// Fills `all`, an equal part for each rank of `group`, whose part for this rank is already set.
void all_gather_bytes(Worker& worker, const char* op, const Placement& group,
                      std::span<std::byte> all);
void broadcast_bytes(Worker& worker, const char* op, int root, std::span<const int> receivers,
                     std::span<std::byte> bytes);

/// Every rank's value, in the order of `group`, which holds this rank. Each pair swaps a message,
/// so one that was sent earlier and never received is found here.
template <class Pod>
requires std::is_trivially_copyable_v<Pod> std::vector<Pod> all_gather_pod(Worker& worker,
                                                                           const char* op,
                                                                           const Placement& group,
                                                                           const Pod& mine) {
  std::vector<Pod> all(group.size(), mine);
  all_gather_bytes(worker, op, group, std::as_writable_bytes(std::span(all)));
  return all;
}

/// Gives the root's `value` to the receivers. Any other rank returns at once.
template <class Pod>
requires std::is_trivially_copyable_v<Pod>
void broadcast_pod(Worker& worker, const char* op, int root, std::span<const int> receivers,
                   Pod& value) {
  broadcast_bytes(worker, op, root, receivers, std::as_writable_bytes(std::span(&value, 1)));
}

/// Whether `mine` is true on any rank of the job. It takes a logarithmic number of rounds, and a
/// report calls it a `kind`.
bool is_true_on_any_rank(Worker& worker, const char* op, const char* kind, bool mine);

/// The ranks of the job that are not in `placement`.
std::vector<int> ranks_outside(const Worker& worker, const Placement& placement);

/// Gives the `value` of the placement's first rank to the ranks outside it.
template <class Pod>
void broadcast_to_outsiders(Worker& worker, const char* op, const Placement& placement,
                            Pod& value) {
  broadcast_pod(worker, op, placement.ranks()[0], ranks_outside(worker, placement), value);
}

/// Text of a bounded length, to go in a POD.
class FixedString {
 public:
  FixedString() = default;
  /// A longer text is cut between two characters of UTF-8.
  explicit FixedString(std::string_view text);
  std::string str() const { return letters_; }

 private:
  char letters_[232] = {};
};

/// A row for each different entry, with the ranks that gave it.
std::string table_by_rank(std::span<const int> ranks, std::span<const FixedString> entries);

}  // namespace plait
