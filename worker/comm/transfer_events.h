#pragma once

#include "worker/worker.h"

namespace plait {

/// What `comm.trace` lists for these moves, which make one transfer. Their views are not looked at.
TransferLog events_of(std::span<const boxing::Move> moves, const Site* site);

}  // namespace plait
