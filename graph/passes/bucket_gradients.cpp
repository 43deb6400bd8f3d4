#include "graph/passes/passes.h"
#include "graph/passes/uses.h"
#include "worker/layout/box.h"

namespace plait::graph {
namespace {

int64_t bytes_of(const Entry& transfer) { return transfer.step.moves[0].source.nbytes(); }

/// Between placements, whether a rank has messages differs from tensor to tensor.
bool move_alike(const Entry& a, const Entry& b) {
  const auto &first = a.step.moves[0], &second = b.step.moves[0];
  return !a.leaves_placement && first.source.layout() == second.source.layout() &&
         first.target == second.target;
}

void add_to_bucket(Entry& bucket, const Entry& transfer) {
  // A dry run numbers the operands through the reads and then the writes.
  const int count = static_cast<int>(bucket.step.moves.size());
  for (auto& [operand, chain] : bucket.blocks) operand += static_cast<int>(operand >= count);
  for (const auto& [operand, chain] : transfer.blocks) {
    bucket.blocks.emplace_back(operand == 0 ? count : 2 * count + 1, chain);
  }
  bucket.step.moves.push_back(transfer.step.moves[0]);
  bucket.step.reads.push_back(transfer.step.reads[0]);
  bucket.step.writes.push_back(transfer.step.writes[0]);
}

/// Joins `transfers`, and appends to `order` those that have become buckets.
void fill_buckets(Tape& tape, std::vector<int> transfers, std::vector<int>& order) {
  while (!transfers.empty()) {
    Entry& bucket = tape.entries[order.emplace_back(transfers[0])];
    int64_t nbytes = bytes_of(bucket);
    std::vector<int> left;
    for (int index : std::span(transfers).subspan(1)) {
      const Entry& next = tape.entries[index];
      const bool is_alike = move_alike(bucket, next);
      nbytes += is_alike ? bytes_of(next) : 0;
      if (is_alike && nbytes <= kBucketBytes) {
        add_to_bucket(bucket, next);
      } else {
        left.push_back(index);
      }
    }
    transfers = std::move(left);
  }
}

}  // namespace

void bucket_gradients(Tape& tape) {
  const Uses uses(tape);
  // What prepares a gradient goes ahead of the buckets, and what needs its sum after them.
  std::vector<int> order, transfers, after;
  std::vector<bool> waits(tape.entries.size());
  const auto end_run = [&] {
    fill_buckets(tape, transfers, order);
    order.insert(order.end(), after.begin(), after.end());
    for (auto* list : {&transfers, &after}) {
      for (int index : std::exchange(*list, {})) waits[index] = false;
    }
  };
  for (int index = 0; index < std::ssize(tape.entries); ++index) {
    const Entry& entry = tape.entries[index];
    if (!entry.reduces_gradient) end_run();
    if (std::ranges::any_of(uses.predecessors(index), [&](int other) { return waits[other]; })) {
      after.push_back(index);
    } else if (entry.reduces_gradient && entry.step.moves.size() == 1) {
      transfers.push_back(index);
    } else {
      order.push_back(index);
      continue;
    }
    waits[index] = true;
  }
  end_run();
  tape.keep_in_order(order);
}

}  // namespace plait::graph
