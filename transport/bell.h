#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "control/system.h"

namespace plait {

/// Wakes a thread that sleeps in `poll`, from any process that has been handed the descriptor.
/// Unlike a futex, it can be waited for together with sockets.
class Bell {
 public:
  Bell() : descriptor_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd")) {}
  explicit Bell(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  int descriptor() const { return descriptor_.get(); }
  pollfd watched() const { return {descriptor(), POLLIN, 0}; }
  void ring() const { eventfd_write(descriptor(), 1); }
  void silence() const {
    eventfd_t rings = 0;
    eventfd_read(descriptor(), &rings);
  }

 private:
  Descriptor descriptor_;
};

}  // namespace plait
