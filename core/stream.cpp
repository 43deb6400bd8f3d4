#include "core/stream.h"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace plait {

class WorkQueue {
 public:
  void serve(std::chrono::microseconds delay) {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return closed || !pending.empty(); });
      if (pending.empty()) return;
      std::function<void()> work = std::move(pending.front());
      pending.pop_front();
      lock.unlock();
      std::this_thread::sleep_for(delay);
      const std::exception_ptr thrown = attempt(std::exchange(work, nullptr));
      lock.lock();
      if (!error) error = thrown;
      ++finished;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> pending;
  uint64_t given = 0, finished = 0;
  std::exception_ptr error;
  bool closed = false;

 private:
  static std::exception_ptr attempt(const std::function<void()>& work) {
    try {
      work();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }
};

bool Event::reached() const {
  if (!queue_) return true;
  const std::lock_guard lock(queue_->mutex);
  return queue_->finished >= position_;
}

bool Event::wait_for(std::chrono::milliseconds limit) const {
  if (!queue_) return true;
  std::unique_lock lock(queue_->mutex);
  return queue_->changed.wait_for(lock, limit, [&] { return queue_->finished >= position_; });
}

void Event::wait() const {
  if (!queue_) return;
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait(lock, [&] { return queue_->finished >= position_; });
  if (queue_->error) std::rethrow_exception(std::exchange(queue_->error, nullptr));
}

Stream::Stream(std::chrono::microseconds delay)
    : queue_(std::make_shared<WorkQueue>()),
      thread_([queue = queue_, delay] { queue->serve(delay); }) {}

Stream::~Stream() {
  if (is_immediate()) return;
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->closed = true;
  }
  queue_->changed.notify_all();
  thread_.join();
}

Event Stream::record() const {
  if (is_immediate()) return {};
  const std::lock_guard lock(queue_->mutex);
  return {queue_, queue_->given};
}

void Stream::wait(const Event& event) {
  if (event.queue_ && event.queue_ != queue_) run([event] { event.wait(); });
}

void Stream::enqueue(std::function<void()> work) {
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->pending.push_back(std::move(work));
    ++queue_->given;
  }
  queue_->changed.notify_all();
}

}  // namespace plait
