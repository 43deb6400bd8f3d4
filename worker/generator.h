#pragma once

#include <array>

#include "kernels/random.h"

namespace plait {

class Worker;

/// A seed, and how many tensors have been drawn from it. Global and local draws are counted apart,
/// so a rank that draws some local numbers alone stays in step with the others.
class Generator {
 public:
  /// The seed and offset of the local draws, then of the global ones.
  using State = std::array<uint64_t, 4>;

  /// Seeded from the system's entropy.
  Generator();

  void seed(uint64_t seed) { set_state({seed, 0, seed, 0}); }
  uint64_t initial_seed() const { return local_.seed; }
  State state() const { return {local_.seed, local_.offset, global_.seed, global_.offset}; }
  void set_state(const State& state);

  /// The first global draw after seeding takes rank 0's seed, so all ranks must make it.
  kernels::Draw next(Worker& worker, bool is_global);

 private:
  kernels::Draw local_, global_;
  bool agreed_ = false;
};

}  // namespace plait
