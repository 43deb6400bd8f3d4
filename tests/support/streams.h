#pragma once

#include <memory>

#include "core/device.h"
#include "core/stream.h"

namespace plait {

/// Set in the program that runs the transport and boxing suites through NCCL.
inline bool suites_use_gpus = false;

inline std::unique_ptr<Stream> stream_for(int rank) {
  return suites_use_gpus ? std::make_unique<Stream>(open_cuda(rank)) : std::make_unique<Stream>();
}

}  // namespace plait
