#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

namespace plait {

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

  std::shared_ptr<WorkQueue> queue_;
  uint64_t position_ = 0;
};

/// An ordered queue of work. Every kernel and every transfer is given to one.
class Stream {
 public:
  /// Runs each piece of work at once, on the caller's thread.
  Stream() = default;
  /// Runs the work on a thread of its own. Tests give a `delay` before each piece, which exposes
  /// memory that is read too early or reused too soon.
  explicit Stream(std::chrono::microseconds delay);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  bool is_immediate() const { return queue_ == nullptr; }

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
};

}  // namespace plait
