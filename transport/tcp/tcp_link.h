#pragma once

// A link over a TCP connection.

#include "control/system.h"
#include "transport/fabric.h"

namespace plait {

/// Makes the connection break if the other machine has not answered for about that long. A rank
/// that is only busy or stopped does not break it.
void set_up_tcp(const Descriptor& socket, double patience_seconds);

std::unique_ptr<Outlet> open_tcp_outlet(Descriptor socket);
std::unique_ptr<Inlet> open_tcp_inlet(Descriptor socket);

}  // namespace plait
