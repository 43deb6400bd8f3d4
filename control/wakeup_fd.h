#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "control/system.h"

namespace plait {

/// Wakes a thread that sleeps in `poll`, from any process that has been handed the descriptor.
/// Unlike a futex, it can be waited for together with sockets.
class WakeupFd {
 public:
  WakeupFd() : descriptor_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd")) {}
  explicit WakeupFd(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  int descriptor() const { return descriptor_.get(); }
  pollfd watched() const { return {descriptor(), POLLIN, 0}; }
  void notify() const { eventfd_write(descriptor(), 1); }
  void clear() const {
    eventfd_t count = 0;
    eventfd_read(descriptor(), &count);
  }

 private:
  Descriptor descriptor_;
};

}  // namespace plait
