#include "transport/nccl/communicators.h"

#include <algorithm>
#include <cstdlib>
#include <future>
#include <utility>

#include "core/error.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kWatchPeriod = 50ms;
/// A call is usually in progress for some tens of microseconds.
constexpr auto kSpin = 1ms;
/// NCCL may notice a lost peer before the job does, whose report says more.
constexpr auto kWaitForReport = 2s;
/// Closing may wait for the other ranks of the machine, which may have much left to do.
constexpr auto kWaitForClosing = 3s;

/// NCCL refuses two ranks on one GPU unless it takes them to be on different machines. Only the
/// launcher's ranks are known to see the same GPUs.
void let_ranks_share_gpus(const JobConfig& config) {
  if (!config.launched || config.node_count > 1 || config.world_size <= count_gpus()) return;
  setenv("NCCL_HOSTID", text("plait-rank-{}", config.rank).c_str(), 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

}  // namespace

const Nccl& Communicators::library() {
  if (library_ == nullptr) {
    let_ranks_share_gpus(job_client_.config());
    library_ = &device_.nccl();
  }
  device_.activate();
  return *library_;
}

/// `start` makes a call of NCCL, and returns the communicator that is then in progress.
template <class Start>
void Communicators::start_and_settle(Start start) {
  check();
  const Nccl& nccl = library();
  std::unique_lock lock(mutex_);
  try {
    if (!has_failed_) {
      const Nccl::Communicator communicator = start(nccl);
      const auto began = Clock::now();
      while (!nccl.is_ready(communicator)) {
        const std::chrono::duration<double> waited = Clock::now() - began;
        if (waited < kSpin) {
          std::this_thread::yield();
          continue;
        }
        job_client_.block([] { std::this_thread::sleep_for(200us); });
        job_client_.require_job();
        if (waited.count() > job_client_.config().timeout_seconds) {
          fail("NCCL has not connected to its peers in {:.0f} s", waited.count());
        }
      }
    }
  } catch (const Error& error) {
    abort_all(error.what());
  } catch (...) {
    abort_all("a transfer between GPUs was interrupted half-way");
    throw;
  }
  lock.unlock();
  check();
}

void Communicators::open(const Ranks& ranks, const Nccl::Id& id) {
  const auto index = std::ranges::find(ranks, job_client_.config().rank) - ranks.begin();
  start_and_settle([&](const Nccl& nccl) {
    const Nccl::Communicator made =
        nccl.open(id, static_cast<int>(ranks.size()), static_cast<int>(index));
    return open_[ranks] = made;
  });
  if (!watcher_.joinable()) watcher_ = std::thread([this] { watch(); });
}

void Communicators::issue(const Ranks& ranks, std::span<const Nccl::Call> calls, void* stream) {
  start_and_settle([&](const Nccl& nccl) {
    nccl.issue(open_.at(ranks), calls, stream);
    return open_.at(ranks);
  });
}

void Communicators::check() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) poll();
  if (!has_failed_) return;
  for (job_client_.require_job(); Clock::now() < failed_at_ + kWaitForReport;
       job_client_.require_job()) {
    job_client_.block([] { std::this_thread::sleep_for(kWatchPeriod); });
  }
  throw PeerError("this rank's GPU can no longer communicate: " + failure_);
}

void Communicators::poll() {
  if (has_failed_ || open_.empty()) return;
  try {
    job_client_.require_job();
    for (const auto& [ranks, communicator] : open_) library_->is_ready(communicator);
  } catch (const std::exception& error) {
    abort_all(error.what());
  }
}

void Communicators::watch() {
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, kWatchPeriod, [&] { return is_stopped_ || has_failed_; })) poll();
}

void Communicators::stop_watching() {
  if (!watcher_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
  }
  stopped_.notify_all();
  watcher_.join();
  is_stopped_ = false;
}

void Communicators::abort_all(const std::string& reason) {
  if (has_failed_) return;
  failure_ = reason;
  failed_at_ = Clock::now();
  has_failed_ = true;
  // All at once: an abort frees memory, which waits for the kernels of the other communicators.
  std::vector<std::jthread> aborts;
  aborts.reserve(open_.size());
  for (auto& entry : open_) {
    aborts.emplace_back([this, communicator = std::exchange(entry.second, nullptr)] {
      library_->abort(communicator);
    });
  }
}

void Communicators::abort(const std::string& reason) {
  stop_watching();
  const std::lock_guard lock(mutex_);
  abort_all(reason);
}

void Communicators::close() {
  check();
  stop_watching();
  if (open_.empty() || has_failed_) return;
  // What this rank has sent may still lie in NCCL's buffers, and would be lost at its exit.
  std::packaged_task<void()> closing([&nccl = *library_, all = std::exchange(open_, {})] {
    for (const auto& [ranks, communicator] : all) nccl.flush(communicator);
    for (const auto& [ranks, communicator] : all) {
      while (!nccl.is_ready(communicator)) std::this_thread::sleep_for(200us);
      nccl.close(communicator);
    }
  });
  std::future<void> closed = closing.get_future();
  std::thread(std::move(closing)).detach();
  if (closed.wait_for(kWaitForClosing) == std::future_status::ready) closed.get();
}

}  // namespace plait
