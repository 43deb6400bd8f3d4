#pragma once

#include <array>
#include <initializer_list>
#include <iterator>
#include <vector>

namespace plait {

/// A vector that allocates nothing for its first N items, which keeps an eager op off the heap.
template <class T, int N = 4>
class SmallVector {
 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): `= default` would zero the items
  explicit SmallVector(size_t count) {
    while (size() < count) push_back(T());
  }
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }

  void push_back(T item) {
    if (size_ < N) {
      inline_[size_] = std::move(item);
    } else {
      if (size_ == N) std::move(inline_.begin(), inline_.end(), std::back_inserter(spilled_));
      spilled_.push_back(std::move(item));
    }
    ++size_;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return size_ <= N ? inline_.data() : spilled_.data(); }
  const T* data() const { return size_ <= N ? inline_.data() : spilled_.data(); }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }
  T& back() { return data()[size_ - 1]; }
  const T& back() const { return data()[size_ - 1]; }
  T* begin() { return data(); }
  T* end() { return data() + size_; }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size_; }

 private:
  size_t size_ = 0;
  std::array<T, N> inline_;
  std::vector<T> spilled_;
};

}  // namespace plait
