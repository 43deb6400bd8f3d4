#pragma once

#include "transport/nccl/nccl.h"

namespace plait::cuda {

/// An Error if the library is missing or too old.
const Nccl& load_nccl();

}  // namespace plait::cuda
