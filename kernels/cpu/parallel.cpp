#include "kernels/cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <mutex>

#include "core/error.h"
#include "kernels/threads.h"

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace plait::kernels {
namespace {

/// Shows ThreadSanitizer a fork or a join, which it cannot see in the system's libgomp.
struct Handover {
#ifdef __SANITIZE_THREAD__
  void give() { __tsan_release(this); }
  void take() { __tsan_acquire(this); }
#else
  void give() {}
  void take() {}
#endif
};

// These describe the process, as OpenMP's pool of threads does.
std::atomic<int> chosen_count = omp_get_max_threads();
std::atomic<bool> is_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });

}  // namespace

int thread_count() { return is_forked_child ? 1 : chosen_count.load(); }

void set_thread_count(int count) {
  if (count < 1) fail<ValueError>("the number of threads must be positive, but got {}", count);
  chosen_count = count;
}

[[gnu::no_sanitize_thread]] void run_on_threads(int64_t count, int64_t most_threads,
                                                const void* body,
                                                void (*call)(const void* body, int64_t first,
                                                             int64_t last)) {
  const int threads = static_cast<int>(std::min<int64_t>(thread_count(), most_threads));
  if (threads == 1 || omp_in_parallel() != 0) return call(body, 0, count);
  std::mutex error_mutex;
  std::exception_ptr error;
  int failed_part = threads;
  Handover start, end;
  start.give();
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < threads; ++part) {
    start.take();
    try {
      call(body, count * part / threads, count * (part + 1) / threads);
    } catch (...) {
      const std::lock_guard lock(error_mutex);
      if (part < failed_part) {
        failed_part = part;
        error = std::current_exception();
      }
    }
    end.give();
  }
  end.take();
  if (error) std::rethrow_exception(error);
}

LibraryThreads::LibraryThreads() : previous_(omp_get_max_threads()) {
  omp_set_num_threads(thread_count());
}

LibraryThreads::~LibraryThreads() { omp_set_num_threads(previous_); }

}  // namespace plait::kernels
