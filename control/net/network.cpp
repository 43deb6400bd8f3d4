#include "control/net/network.h"

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "control/text.h"
#include "core/error.h"

namespace plait {
namespace {

using Found = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// Returns getaddrinfo's error.
int look_up(std::string host, int port, int flags, Found& found) {
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  found.reset(first);
  return error;
}

std::string words_for(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> numeric{};
  getnameinfo(address, size, numeric.data(), numeric.size(), nullptr, 0, NI_NUMERICHOST);
  constexpr std::string_view kMapped = "::ffff:";
  const std::string words = numeric.data();
  const bool is_mapped = words.starts_with(kMapped) && words.find('.') != std::string::npos;
  return is_mapped ? words.substr(kMapped.size()) : words;
}

bool is_numeric(const std::string& host) {
  Found found(nullptr, freeaddrinfo);
  return look_up(host, 0, AI_NUMERICHOST, found) == 0;
}

bool is_localhost(const std::string& host) {
  return std::ranges::any_of(
      std::array{"localhost", "localhost.", "localhost.localdomain", "ip6-localhost"},
      [&](const char* name) { return strcasecmp(host.c_str(), name) == 0; });
}

ino_t inode_of(int descriptor) {
  struct stat facts {};
  return fstat(descriptor, &facts) == 0 && S_ISSOCK(facts.st_mode) ? facts.st_ino : 0;
}

/// gRPC closes sockets without telling us, so each is known by its inode as well as its number.
struct KeptSockets {
  static KeptSockets& of_process() {
    static KeptSockets* const kept = [] {
      pthread_atfork([] { of_process().mutex.lock(); }, [] { of_process().mutex.unlock(); },
                     [] { of_process().close_all(); });
      return new KeptSockets;
    }();
    return *kept;
  }

  void close_all() {
    for (const auto& [number, inode] : inodes) {
      if (inode_of(number) == inode) close(number);
    }
    mutex.unlock();
  }

  std::mutex mutex;
  std::map<int, ino_t> inodes;
};

}  // namespace

SocketAddress::SocketAddress(const std::string& address, int port) {
  Found found(nullptr, freeaddrinfo);
  if (const int error = look_up(address, port, AI_NUMERICHOST, found)) {
    fail("cannot use the address {}: {}", address, gai_strerror(error));
  }
  size_ = found->ai_addrlen;
  std::memcpy(&storage_, found->ai_addr, size_);
}

SocketAddress SocketAddress::near_end_of(int socket) {
  SocketAddress end;
  getsockname(socket, reinterpret_cast<sockaddr*>(&end.storage_), &end.size_);
  return end;
}

SocketAddress SocketAddress::far_end_of(int socket) {
  SocketAddress end;
  getpeername(socket, reinterpret_cast<sockaddr*>(&end.storage_), &end.size_);
  return end;
}

std::string SocketAddress::address() const { return words_for(get()); }

int SocketAddress::port() const {
  return ntohs(family() == AF_INET ? reinterpret_cast<const sockaddr_in*>(&storage_)->sin_port
                                   : reinterpret_cast<const sockaddr_in6*>(&storage_)->sin6_port);
}

std::vector<std::string> addresses_of(const std::string& host) {
  std::vector<std::string> addresses;
  int error = EAI_NONAME;
  for (const std::string& name : split(host, ',')) {
    Found found(nullptr, freeaddrinfo);
    error = look_up(name, 0, 0, found);
    for (const addrinfo* one = found.get(); one != nullptr; one = one->ai_next) {
      const std::string address = words_for(one->ai_addr);
      if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
    }
  }
  if (addresses.empty()) {
    fail("cannot find the master address \"{}\": {}", host, gai_strerror(error));
  }
  std::stable_partition(addresses.begin(), addresses.end(), std::not_fn(is_ipv6));
  return addresses;
}

bool is_shared_name(const std::string& host) { return !is_numeric(host) && !is_localhost(host); }

bool names_loopback(const std::string& host) {
  return is_localhost(host) || (is_numeric(host) && is_loopback(addresses_of(host).front()));
}

bool is_ipv6(const std::string& address) { return address.find(':') != std::string::npos; }

bool is_of_this_machine(const std::string& address) {
  const SocketAddress any_port(address, 0);
  const Descriptor probe(socket(any_port.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return probe && bind(probe.get(), any_port.get(), any_port.size()) == 0;
}

std::string interface_address(const std::string& interface, const std::string& like) {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> all(first, freeifaddrs);
  std::string other_family;
  std::set<std::string> usable;
  for (const ifaddrs* one = first; one != nullptr; one = one->ifa_next) {
    const int family = one->ifa_addr != nullptr ? one->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    std::string address = words_for(one->ifa_addr);
    // A link-local address holds the name of the interface, which means nothing elsewhere.
    if (address.find('%') != std::string::npos) continue;
    usable.insert(one->ifa_name);
    if (one->ifa_name != interface) continue;
    if (is_ipv6(address) == is_ipv6(like)) return address;
    if (other_family.empty()) other_family = address;
  }
  if (other_family.empty()) {
    fail<ValueError>("{} has no network interface \"{}\" with an address; choose among {}",
                     host_name(), interface, fmt::format("{}", fmt::join(usable, ", ")));
  }
  return other_family;
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return text("{} {} {}", host_name(), boot, network.st_ino);
}

Descriptor open_socket(int family) {
  Descriptor opened(socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!opened) return opened;
  keep_from_children(opened.get());
  const int on = 1;  // Accepted sockets inherit it.
  if (family != AF_UNIX) setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return opened;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

void keep_from_children(int socket) {
  KeptSockets& kept = KeptSockets::of_process();
  const std::lock_guard lock(kept.mutex);
  kept.inodes[socket] = inode_of(socket);
}

}  // namespace plait
