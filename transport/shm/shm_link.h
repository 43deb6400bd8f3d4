#pragma once

// A link between two processes of one machine: a ring in shared memory. The two ends hand each
// other the memory and their wake-up fds over `socket`.

#include "control/wakeup_fd.h"
#include "transport/fabric.h"

namespace plait {

/// The ring is smaller where the machine has more `ranks`.
std::unique_ptr<Sender> open_shm_sender(Descriptor socket, const WakeupFd& own, int ranks);
std::unique_ptr<Receiver> open_shm_receiver(Descriptor socket, const WakeupFd& own);

}  // namespace plait
