#pragma once

namespace plait::kernels {

/// How many threads a kernel may use. It starts as OMP_NUM_THREADS, or else the usable cores, and
/// is 1 in a forked child, which has lost the parent's threads.
int thread_count();
void set_thread_count(int count);

}  // namespace plait::kernels
