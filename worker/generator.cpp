#include "worker/generator.h"

#include <random>

#include "worker/claims.h"

namespace plait {

Generator::Generator() {
  std::random_device entropy;
  seed((uint64_t{entropy()} << 31) ^ entropy());
}

Generator::State Generator::state() const {
  const auto& [local, global, is_agreed] = *streams_;
  return {local.seed, local.offset, global.seed, global.offset};
}

void Generator::set_state(const State& state) {
  *streams_ = {{state[0], state[1]}, {state[2], state[3]}};
}

kernels::Draw Generator::next(Worker& worker, bool is_global) {
  if (is_global && !streams_->is_agreed) {
    tell(worker, "a random op's seed", 0, worker.world().ranks(), streams_->global);
    streams_->is_agreed = true;
  }
  kernels::Draw& stream = is_global ? streams_->global : streams_->local;
  return {stream.seed, stream.offset++};
}

}  // namespace plait
