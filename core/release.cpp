#include "core/release.h"

#include <vector>

namespace plait {

void release_iteratively(std::shared_ptr<const void> reference) {
  using References = std::vector<std::shared_ptr<const void>>;
  thread_local constinit References* waiting = nullptr;
  if (reference.use_count() != 1) return;
  if (waiting != nullptr) return waiting->push_back(std::move(reference));
  References queue;
  waiting = &queue;
  reference.reset();
  while (!queue.empty()) {
    reference = std::move(queue.back());
    queue.pop_back();
    reference.reset();
  }
  waiting = nullptr;
}

}  // namespace plait
