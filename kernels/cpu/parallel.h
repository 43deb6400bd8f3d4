#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/walk.h"

namespace plait::kernels {

/// About the least work, in simple operations on elements, that is worth waking a thread for.
inline constexpr int64_t kThreadWork = 1 << 15;

/// The non-template part of `parallel_for`. It rethrows the error of the earliest range.
void run_on_threads(int64_t count, int64_t most_threads, const void* body,
                    void (*call)(const void* body, int64_t first, int64_t last));

/// Calls `body(first, last)` on ranges that cover [0, count), where an item is `cost` work. The
/// ranges depend on the number of threads, so a result must not depend on them.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  if (count == 0) return;
  const int64_t most_threads = std::min(count, count * std::min(cost, kThreadWork) / kThreadWork);
  if (most_threads <= 1) return body(int64_t{0}, count);
  run_on_threads(count, most_threads, &body, [](const void* erased, int64_t first, int64_t last) {
    (*static_cast<const Body*>(erased))(first, last);
  });
}

/// Makes oneDNN, which asks OpenMP, use `thread_count()` threads within a scope. OpenMP's setting
/// is put back, because other libraries in the process share it.
class [[nodiscard]] LibraryThreads {
 public:
  LibraryThreads();
  ~LibraryThreads();
  LibraryThreads(const LibraryThreads&) = delete;
  LibraryThreads& operator=(const LibraryThreads&) = delete;

 private:
  int previous_;
};

}  // namespace plait::kernels
