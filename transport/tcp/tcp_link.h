#pragma once

// A link over a TCP connection.

#include "control/system.h"
#include "transport/fabric.h"

namespace plait {

/// Makes the connection break if the other machine has not answered for about that long. A rank
/// that is only busy or stopped does not break it.
void set_up_tcp(const Descriptor& socket, double patience_seconds);

std::unique_ptr<Sender> open_tcp_sender(Descriptor socket);
std::unique_ptr<Receiver> open_tcp_receiver(Descriptor socket);

}  // namespace plait
