#include "transport/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <cstring>

#include "core/error.h"

namespace plait {
namespace {

Descriptor open_socket(int family) {
  const int number = socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (number < 0 && errno == EMFILE) {
    fail("cannot open a socket: too many open files; raise `ulimit -n`");
  }
  return Descriptor(checked(number, "open a socket"));
}

struct Endpoint {
  Endpoint(const std::string& host, int port) {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
      fail("cannot use the address \"{}\": {}", host, gai_strerror(error));
    }
    size = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, size);
    freeaddrinfo(found);
  }
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size;
};

Descriptor listen_at(const sockaddr* address, socklen_t size, const std::string& action) {
  Descriptor listener = open_socket(address->sa_family);
  checked(bind(listener.get(), address, size), action);
  checked(listen(listener.get(), SOMAXCONN), action);
  return listener;
}

Descriptor call(const sockaddr* address, socklen_t size) {
  Descriptor socket = open_socket(address->sa_family);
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
  const Endpoint any_port(host, 0);
  return listen_at(any_port.address(), any_port.size, "listen for other ranks at " + host);
}

int port_of(const Descriptor& listener) {
  // The port has the same place in both families.
  sockaddr_in6 own{};
  socklen_t size = sizeof own;
  checked(getsockname(listener.get(), reinterpret_cast<sockaddr*>(&own), &size), "find a port");
  return ntohs(own.sin6_port);
}

Descriptor call_locally(const std::string& name) {
  const AbstractName abstract(name);
  return call(abstract.address(), abstract.size);
}

Descriptor call_on_tcp(const std::string& host, int port) {
  const Endpoint peer(host, port);
  return call(peer.address(), peer.size);
}

bool is_local(const Descriptor& socket) {
  int family = 0;
  socklen_t size = sizeof family;
  return getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void await(std::span<pollfd> watched, Clock::duration limit) {
  const int64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(limit).count(), 0);
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ppoll(watched.data(), watched.size(), &time, nullptr);
}

}  // namespace plait
