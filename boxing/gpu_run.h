#pragma once

#include "boxing/run.h"

namespace plait::boxing {

/// `run` for a stream of a GPU. A move that is one of NCCL's collectives becomes that, and the
/// others, such as those of uneven regions, become sends and receives.
Event run_on_gpu(Transport& transport, Stream& stream, std::span<Move> moves, const Cause& cause,
                 Reduction reduction = Reduction::kSum);

}  // namespace plait::boxing
