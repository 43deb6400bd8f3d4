#pragma once

#include <cstddef>
#include <cstdint>

namespace plait::kernels {

/// Uninitialised working memory for one scope, aligned for vectors. A small amount lies on the
/// stack, and a thread keeps its moderate blocks, so a steady loop does not allocate.
class ScratchBytes {
 public:
  explicit ScratchBytes(int64_t size) {
    if (size > kInlineSize) acquire(size);
  }
  ~ScratchBytes() {
    if (capacity_ != 0) release();
  }
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

  std::byte* data() const { return data_; }

 private:
  static constexpr int64_t kInlineSize = 1024;
  void acquire(int64_t size);
  void release();

  alignas(64) std::byte inline_[kInlineSize];
  std::byte* data_ = inline_;
  int64_t capacity_ = 0;
};

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : bytes_(count * sizeof(T)) {}

  T* data() const { return reinterpret_cast<T*>(bytes_.data()); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  ScratchBytes bytes_;
};

}  // namespace plait::kernels
