#pragma once

// Collectives on local tensors in which ranks pass on what they receive. Each returns false, on all
// ranks and having done nothing, if direct messages are as good.

#include "worker/comm/collectives.h"
#include "worker/worker.h"

namespace plait {

/// `label` describes one of its tensors, and `call` goes into the tags.
bool relay_collective(Worker& worker, const Collective& collective, const TransferLabel& label,
                      const TransferEvent& event, Digest call);

/// Overwrites `data` on the ranks of `group` with that of `root`.
bool relay_broadcast(Worker& worker, const char* op, const Placement& group, int root,
                     const View& data, Digest call);

}  // namespace plait
