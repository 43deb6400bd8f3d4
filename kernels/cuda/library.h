#pragma once

// What the calls of cuBLASLt and cuDNN share.

#include <map>
#include <mutex>
#include <vector>

#include "core/device.h"
#include "kernels/cuda/scratch.h"
#include "kernels/elementwise.h"

namespace plait::kernels::cuda {

/// Everything that a cached call depends on.
using CacheKey = std::vector<int64_t>;

/// Holds the handle and cached calls that a library has on a stream's GPU. They are made on first
/// use, and never destroyed, since the driver may have gone by the time that static objects are.
template <class State>
class Held {
 public:
  explicit Held(const Stream& stream) : lock_(mutex_) {
    static auto* const states = new std::map<int, State>();
    stream.device()->activate();
    state_ = &states->try_emplace(stream.device()->index()).first->second;
  }

  State* operator->() const { return state_; }

 private:
  static inline std::mutex mutex_;
  std::lock_guard<std::mutex> lock_;
  State* state_;
};

/// The largest power of two, up to 256, that divides an address and those `step` bytes apart.
inline int64_t alignment_of(const void* data, int64_t step = 0) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | step | 256;
  return static_cast<int64_t>(bits & -bits);
}

/// What tensor cores and cuDNN ask of an address, and of the bytes between rows.
inline constexpr int64_t kLibraryAlignment = 16;

inline bool is_half(DType dtype) { return is_floating(dtype) && size_of(dtype) == 2; }

/// A view as a library can take it: itself if `is_usable`, or else dense scratch.
class Staged {
 public:
  Staged(Stream& stream, const View& view, bool is_usable)
      : stream_(stream),
        original_(view),
        copy_(stream, is_usable ? 0 : view.nbytes()),
        view_(is_usable ? view : View::dense(copy_.data(), view.dtype, view.shape)) {}

  const View& view() const { return view_; }
  /// Takes the values of the original.
  const View& read() const {
    if (view_.data != original_.data) kernels::copy(stream_, original_, view_);
    return view_;
  }
  /// Gives the values to the original.
  void write() const {
    if (view_.data != original_.data) kernels::copy(stream_, view_, original_);
  }

 private:
  Stream& stream_;
  View original_;
  ScratchBytes copy_;
  View view_;
};

}  // namespace plait::kernels::cuda
