#pragma once

#include <functional>

#include "worker/worker.h"

namespace plait {

/// Runs `body` as this process's rank of its job, or as a job of one rank if nothing launched it.
/// An exception that leaves `body` ends the job, and is shown once. Returns the status for `main`.
/// No tensor may outlive the call.
int run_rank(const std::function<void(Worker&)>& body);

}  // namespace plait
