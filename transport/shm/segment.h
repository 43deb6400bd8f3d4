#pragma once

#include <optional>
#include <span>
#include <vector>

#include "control/system.h"

namespace plait {

/// Shared memory without a name, so that it is gone with the last process that maps it.
class Segment {
 public:
  /// New zeroed memory. It is reserved now, so a lack of it is an error here and no SIGBUS later.
  static Descriptor create(size_t bytes);

  /// Maps all of `memory`, which may then be closed. A forked child does not inherit the mapping.
  explicit Segment(const Descriptor& memory);
  Segment(Segment&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  std::span<std::byte> bytes() const { return bytes_; }
  template <class T>
  T& as() const {
    return *reinterpret_cast<T*>(bytes_.data());
  }

 private:
  std::span<std::byte> bytes_;
};

/// Descriptors that one process hands another over a Unix socket.
using Descriptors = std::vector<Descriptor>;

/// Returns false if the other end has gone.
bool send_descriptors(const Descriptor& socket, std::initializer_list<int> descriptors);
/// Nothing if none has arrived yet, and an empty one if none ever will.
std::optional<Descriptors> receive_descriptors(const Descriptor& socket);

}  // namespace plait
