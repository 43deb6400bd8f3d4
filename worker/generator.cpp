#include "worker/generator.h"

#include <random>

#include "worker/claims.h"

namespace plait {

Generator::Generator() {
  std::random_device entropy;
  seed((uint64_t{entropy()} << 31) ^ entropy());
}

void Generator::set_state(const State& state) {
  local_ = {state[0], state[1]};
  global_ = {state[2], state[3]};
  agreed_ = false;
}

kernels::Draw Generator::next(Worker& worker, bool is_global) {
  if (is_global && !agreed_) {
    tell(worker, "a random op's seed", 0, worker.world().ranks(), global_);
    agreed_ = true;
  }
  kernels::Draw& stream = is_global ? global_ : local_;
  return {stream.seed, stream.offset++};
}

}  // namespace plait
