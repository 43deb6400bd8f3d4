#pragma once

#include <array>
#include <memory>

#include "kernels/random.h"

namespace plait {

class Worker;

/// A seed, and how many tensors have been drawn from it. Its copies are the same generator.
///
/// The local count covers all of this rank's draws, as one process would count them. Global draws
/// have a count of their own, so a rank that draws some local numbers alone stays in step with the
/// others. That count starts at rank 0's local one, and catches up with it where ranks meet anyway.
class Generator {
 public:
  /// The seed and offset of the local draws, then of the global ones.
  using State = std::array<uint64_t, 4>;

  /// Seeded from the system's entropy.
  Generator();

  void seed(uint64_t seed);
  /// The trace of a graph in which it was seeded, or zero.
  uint32_t seeded_in() const { return streams_->seeded_in; }
  uint64_t initial_seed() const { return streams_->local.seed; }
  bool is(const Generator& other) const { return streams_ == other.streams_; }
  State state() const;
  void set_state(const State& state);

  /// The first global draw after seeding takes rank 0's seed, so all ranks must make it.
  kernels::Draw next(Worker& worker, bool is_global);

  uint64_t local_count() const { return streams_->local.offset; }
  /// Moves the global draws on to rank 0's `local_count`. All ranks call it with that number.
  void catch_up(uint64_t count);

 private:
  struct Streams {
    kernels::Draw local, global;
    bool is_agreed = false;
    uint32_t seeded_in = 0;
  };
  std::shared_ptr<Streams> streams_ = std::make_shared<Streams>();
};

}  // namespace plait
