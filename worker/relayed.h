#pragma once

// Collectives on local tensors as the planner's moves, where it would relay those. Each returns
// false, on all ranks and having done nothing, if direct messages are as good.

#include "worker/collectives.h"

namespace plait {

/// `call` goes into the tags.
bool relay_collective(Worker& worker, const Collective& collective, Digest call);

/// Overwrites `data` on the ranks of `group` with that of `root`.
bool relay_broadcast(Worker& worker, const char* op, const Placement& group, int root,
                     const View& data, Digest call);

}  // namespace plait
