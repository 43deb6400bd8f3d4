#include "core/held_launches.h"

#include <atomic>
#include <mutex>
#include <vector>

namespace plait {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<HeldLaunches*> all;
  /// Spares a launch the lock while nothing is held.
  std::atomic<size_t> size = 0;
};

// Never destroyed, as streams are used while the process exits.
Registry& registry() {
  static auto& one = *new Registry;
  return one;
}

}  // namespace

HeldLaunches::HeldLaunches(const Stream& stream) : stream_(stream) {
  const std::lock_guard lock(registry().mutex);
  registry().all.push_back(this);
  ++registry().size;
}

HeldLaunches::~HeldLaunches() {
  const std::lock_guard lock(registry().mutex);
  registry().size -= std::erase(registry().all, this);
}

HeldLaunches* HeldLaunches::of(const Stream& stream) {
  if (registry().size == 0) return nullptr;
  const std::lock_guard lock(registry().mutex);
  for (HeldLaunches* held : registry().all) {
    if (&held->stream_ == &stream) return held;
  }
  return nullptr;
}

}  // namespace plait
