#pragma once

// A link over a TCP connection. It breaks if the other machine has not answered for about
// `patience_seconds`; a rank that is only busy or stopped does not break it.

#include "control/system.h"
#include "transport/fabric.h"

namespace plait {

std::unique_ptr<Outlet> open_tcp_outlet(Descriptor socket, double patience_seconds);
std::unique_ptr<Inlet> open_tcp_inlet(Descriptor socket, double patience_seconds);

}  // namespace plait
