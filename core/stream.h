#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

namespace plait {

class Allocator;
class Device;
class DeviceEvent;
class WorkQueue;

/// A point in a stream's work. The default event is already reached.
class Event {
 public:
  Event() = default;

  bool reached() const;
  /// Blocks for at most `limit`, and says whether the event was reached.
  bool wait_for(std::chrono::milliseconds limit) const;
  /// Blocks, then rethrows the first error of the stream's work that nobody has seen yet.
  void wait() const;

 private:
  friend class Stream;
  Event(std::shared_ptr<WorkQueue> queue, uint64_t position)
      : queue_(std::move(queue)), position_(position) {}
  explicit Event(std::shared_ptr<const DeviceEvent> event) : on_device_(std::move(event)) {}

  std::shared_ptr<WorkQueue> queue_;
  uint64_t position_ = 0;
  std::shared_ptr<const DeviceEvent> on_device_;
};

/// An ordered queue of work. Every kernel and every transfer is given to one.
class Stream {
 public:
  /// Runs each piece of work at once, on the caller's thread.
  Stream() = default;
  /// Runs the work on a thread of its own. Tests give a `delay` before each piece, which exposes
  /// memory that is read too early or reused too soon.
  explicit Stream(std::chrono::microseconds delay);
  /// A stream of a GPU. Kernels are launched on `native()`, and `run` is not for it.
  explicit Stream(Device& device, bool is_urgent = false);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  bool is_immediate() const { return queue_ == nullptr && device_ == nullptr; }
  /// Null on the CPU.
  Device* device() const { return device_; }
  /// The cudaStream_t. Asking for it makes its GPU the thread's current one.
  void* native() const;
  /// Memory for one launch. No tensor ever gets it, so a launch that is replayed may use it again.
  Allocator& scratch();

  /// `work` may run after the caller has returned, so it must capture by value.
  template <class Work>
  void run(Work&& work) {
    if (is_immediate()) {
      work();
    } else {
      enqueue(std::forward<Work>(work));
    }
  }

  /// The point after all the work given so far.
  Event record() const;
  /// Holds back later work until `event` is reached.
  void wait(const Event& event);
  void synchronize() const { record().wait(); }

 private:
  void enqueue(std::function<void()> work);

  std::shared_ptr<WorkQueue> queue_;
  std::thread thread_;
  Device* device_ = nullptr;
  void* native_ = nullptr;
  std::shared_ptr<Allocator> scratch_;
};

}  // namespace plait
