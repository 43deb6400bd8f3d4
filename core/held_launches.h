#pragma once

#include "core/stream.h"

namespace plait {

/// Launches that are kept from a GPU's stream for a while, so that several can be joined. Any other
/// use of the stream releases them first, so nothing can tell that they were late.
class HeldLaunches {
 public:
  explicit HeldLaunches(const Stream& stream);
  virtual ~HeldLaunches();
  HeldLaunches(const HeldLaunches&) = delete;
  HeldLaunches& operator=(const HeldLaunches&) = delete;

  /// The oldest that lives for `stream`, or null.
  static HeldLaunches* of(const Stream& stream);

  /// Launches all that is held. It is called again from within, when those launches use the stream.
  virtual void release() = 0;

 private:
  const Stream& stream_;
};

}  // namespace plait
