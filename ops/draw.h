#pragma once

// A random op takes its seed and offset as its last two scalars, so that they are no part of a
// cached decision but are part of the result's id.

#include "ops/functions.h"
#include "worker/dispatch/recorder.h"
#include "worker/thread_state.h"
#include "worker/worker.h"

namespace plait::ops {

inline std::array<Scalar, 2> next_draw(const Tensor& tensor, Generator* generator) {
  Worker& worker = tensor.worker();
  Generator& source = generator != nullptr ? *generator : worker.generator();
  if (this_thread.recorder != nullptr)
    return this_thread.recorder->draw(source, tensor.is_global());
  const kernels::Draw draw = source.next(worker, tensor.is_global());
  return {static_cast<int64_t>(draw.seed), static_cast<int64_t>(draw.offset)};
}

inline kernels::Draw draw_of(const KernelCall& c) {
  const auto last = c.scalars.last<2>();
  return {static_cast<uint64_t>(last[0].as_int()), static_cast<uint64_t>(last[1].as_int())};
}

}  // namespace plait::ops
