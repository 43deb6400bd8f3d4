#include "worker/tensor/generator.h"

#include <algorithm>
#include <random>

#include "worker/autograd/recomputation.h"
#include "worker/comm/pod.h"
#include "worker/dispatch/recorder.h"
#include "worker/thread_state.h"

namespace plait {

Generator::Generator() {
  std::random_device entropy;
  const uint64_t seed = (uint64_t{entropy()} << 31) ^ entropy();
  set_state({seed, 0, seed, 0});
}

void Generator::seed(uint64_t seed) {
  set_state({seed, 0, seed, 0});
  if (this_thread.recorder != nullptr) streams_->seeded_in = this_thread.recorder->trace();
}

Generator::State Generator::state() const {
  const auto& [local, global, is_agreed, seeded_in] = *streams_;
  return {local.seed, local.offset, global.seed, global.offset};
}

void Generator::set_state(const State& state) {
  *streams_ = {{state[0], state[1]}, {state[2], state[3]}};
}

kernels::Draw Generator::next(Worker& worker, bool is_global) {
  const auto fresh = [&] {
    auto& [local, global, is_agreed, seeded_in] = *streams_;
    if (is_global && !is_agreed) {
      if (global.offset == 0) global.offset = local.offset;
      broadcast_pod(worker, "a random op's seed", 0, worker.world().ranks(), global);
      is_agreed = true;
    }
    const kernels::Draw draw = is_global ? global : local;
    ++local.offset;
    if (is_global) ++global.offset;
    return draw;
  };
  FunctionRun* run = FunctionRun::current();
  return run != nullptr ? run->draw(fresh) : fresh();
}

void Generator::catch_up(uint64_t count) {
  // Zero says that the first global draw is still to come, which catches up by itself.
  uint64_t& offset = streams_->global.offset;
  if (offset != 0) offset = std::max(offset, count);
}

}  // namespace plait
