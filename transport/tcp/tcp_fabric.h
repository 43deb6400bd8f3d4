#pragma once

#include "transport/fabric.h"

namespace plait {

/// Links over TCP: a connection for each sender and receiver. It listens only on the interface
/// through which this machine reaches `master`, a numeric address.
std::unique_ptr<Fabric> open_tcp_fabric(int rank, int world_size, const std::string& master);

}  // namespace plait
