#pragma once

// A link between two processes of one machine: a ring in shared memory. The two ends hand each
// other the memory and their bells over `socket`.

#include "transport/bell.h"
#include "transport/fabric.h"

namespace plait {

/// The ring is smaller where the machine has more `ranks`.
std::unique_ptr<Outlet> open_shm_outlet(Descriptor socket, const Bell& own, int ranks);
std::unique_ptr<Inlet> open_shm_inlet(Descriptor socket, const Bell& own);

}  // namespace plait
