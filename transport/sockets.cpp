#include "transport/sockets.h"

#include "core/error.h"

namespace plait {
namespace {

Descriptor open_or_fail(int family) {
  const int number = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (number < 0 && errno == EMFILE) {
    fail("cannot open a socket: too many open files; raise `ulimit -n`");
  }
  return Descriptor(checked(number, "open a socket"));
}

Descriptor listen_at(const sockaddr* address, socklen_t size, const std::string& action) {
  Descriptor listener = open_or_fail(address->sa_family);
  checked(bind(listener.get(), address, size), action);
  checked(listen(listener.get(), SOMAXCONN), action);
  return listener;
}

Descriptor call(const sockaddr* address, socklen_t size) {
  Descriptor socket = open_or_fail(address->sa_family);
  if (connect(socket.get(), address, size) == 0 || errno == EINPROGRESS) return socket;
  const int error = errno;
  socket = {};
  errno = error;
  return socket;
}

}  // namespace

Descriptor listen_locally(const std::string& name) {
  const AbstractName abstract(name);
  return listen_at(abstract.address(), abstract.size, "listen on a Unix socket");
}

Descriptor listen_on_tcp(const std::string& host) {
  const SocketAddress any_port(host, 0);
  return listen_at(any_port.get(), any_port.size(), "listen for other ranks at " + host);
}

int port_of(const Descriptor& listener) {
  return SocketAddress::near_end_of(listener.get()).port();
}

Descriptor call_locally(const std::string& name) {
  const AbstractName abstract(name);
  return call(abstract.address(), abstract.size);
}

Descriptor call_on_tcp(const std::string& host, int port) {
  const SocketAddress peer(host, port);
  return call(peer.get(), peer.size());
}

bool is_local(const Descriptor& socket) {
  int family = 0;
  socklen_t size = sizeof family;
  return getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX;
}

void await(std::span<pollfd> watched, Clock::duration limit) {
  const int64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(limit).count(), 0);
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ppoll(watched.data(), watched.size(), &time, nullptr);
}

}  // namespace plait
