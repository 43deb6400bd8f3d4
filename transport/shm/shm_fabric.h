#pragma once

#include "transport/fabric.h"

namespace plait {

/// Links between the processes of one machine: a ring in shared memory for each sender and
/// receiver.
std::unique_ptr<Fabric> open_shm_fabric(int rank, int world_size);

}  // namespace plait
