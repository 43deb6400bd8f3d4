#pragma once

// The sockets on which ranks listen and call. None of them blocks.

#include <poll.h>

#include <span>
#include <string>

#include "control/net/network.h"

namespace plait {

/// On a Unix socket that is no file.
Descriptor listen_locally(const std::string& name);
/// On a free port of `host`, a numeric address.
Descriptor listen_on_tcp(const std::string& host);
int port_of(const Descriptor& listener);

// Each starts a call. If it fails at once there is no socket, and `errno` says why.
Descriptor call_locally(const std::string& name);
Descriptor call_on_tcp(const std::string& host, int port);

bool is_local(const Descriptor& socket);

/// Returns when one of the descriptors is ready, after `limit`, or at a signal.
void await(std::span<pollfd> watched, Clock::duration limit);

}  // namespace plait
