#include "core/stream.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/allocator.h"
#include "core/device.h"
#include "core/error.h"
#include "core/held_launches.h"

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
  if (on_device_) return on_device_->wait_for({});
  if (!queue_) return true;
  const std::lock_guard lock(queue_->mutex);
  return queue_->finished >= position_;
}

bool Event::wait_for(std::chrono::milliseconds limit) const {
  if (on_device_) return on_device_->wait_for(limit);
  if (!queue_) return true;
  std::unique_lock lock(queue_->mutex);
  return queue_->changed.wait_for(lock, limit, [&] { return queue_->finished >= position_; });
}

void Event::wait() const {
  if (on_device_) {
    while (!on_device_->wait_for(std::chrono::seconds(1))) continue;
    return on_device_->raise_fault();
  }
  if (!queue_) return;
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait(lock, [&] { return queue_->finished >= position_; });
  if (queue_->error) std::rethrow_exception(std::exchange(queue_->error, nullptr));
}

Stream::Stream(std::chrono::microseconds delay)
    : queue_(std::make_shared<WorkQueue>()),
      thread_([queue = queue_, delay] { queue->serve(delay); }) {}

Stream::Stream(Device& device, bool is_urgent)
    : device_(&device), native_(device.open_stream(is_urgent)) {}

Stream::~Stream() {
  scratch_.reset();
  if (device_ != nullptr) device_->close_stream(native_);
  if (!queue_) return;
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->closed = true;
  }
  queue_->changed.notify_all();
  thread_.join();
}

void* Stream::native() const {
  if (HeldLaunches* held = HeldLaunches::of(*this)) held->release();
  device_->activate();
  return native_;
}

Allocator& Stream::scratch() {
  static std::mutex making;
  const std::lock_guard lock(making);
  if (!scratch_) scratch_ = std::make_shared<Allocator>(*this);
  return *scratch_;
}

Event Stream::record() const {
  if (is_immediate()) return {};
  if (device_ != nullptr) return Event(device_->record(native()));
  const std::lock_guard lock(queue_->mutex);
  return {queue_, queue_->given};
}

void Stream::wait(const Event& event) {
  if (device_ != nullptr)
    return event.on_device_ ? event.on_device_->hold_back(native()) : event.wait();
  if (event.on_device_ || (event.queue_ && event.queue_ != queue_)) run([event] { event.wait(); });
}

void Stream::enqueue(std::function<void()> work) {
  PLAIT_ASSERT(device_ == nullptr);
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->pending.push_back(std::move(work));
    ++queue_->given;
  }
  queue_->changed.notify_all();
}

}  // namespace plait
