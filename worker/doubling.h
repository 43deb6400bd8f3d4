#pragma once

// Small collectives of many ranks, in rounds whose messages go twice as far each time. Each returns
// false, on all ranks and having done nothing, if a message to each peer is as quick.

#include "control/rank/records.h"
#include "worker/collectives.h"

namespace plait {

/// A gather, a scatter or an all-to-all. `label` describes one parcel; `call` goes into the tags.
bool run_by_doubling(Worker& worker, const Collective& collective, const TransferLabel& label,
                     Digest call);

/// A barrier.
bool meet_by_doubling(Worker& worker);

}  // namespace plait
