#pragma once

#include "control/coordinator.h"
#include "control/system.h"

namespace plait {

/// Makes `running_jobs` list the job for as long as the result is open. A file would outlive a
/// coordinator that was killed, so the mark is the name of an abstract socket.
Descriptor advertise(const JobAddress& job);

}  // namespace plait
