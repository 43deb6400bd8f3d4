#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "core/digest.h"

namespace plait {

inline constexpr int kMaxDims = 12;

/// A short list of integers that never allocates: a shape, strides, an offset or some axes.
class Dims {
 public:
  Dims() {}  // NOLINT(modernize-use-equals-default): `= default` would zero the unused slots
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) {
    for (int64_t value : values) push_back(value);
  }
  static Dims filled(int count, int64_t value) {
    Dims dims;
    while (dims.size() < count) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int i) { return values_[i]; }
  int64_t operator[](int i) const { return values_[i]; }
  int64_t& back() { return values_[size_ - 1]; }
  int64_t back() const { return values_[size_ - 1]; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }

  void push_back(int64_t value) {
    if (size_ == kMaxDims) refuse_more();
    values_[size_++] = value;
  }
  void pop_back() { --size_; }
  bool contains(int64_t value) const { return std::find(begin(), end(), value) != end(); }

  /// The items in [first, last).
  Dims slice(int first, int last) const { return Dims(std::span(begin() + first, begin() + last)); }
  Dims with(int index, int64_t value) const {
    Dims changed = *this;
    changed[index] = value;
    return changed;
  }
  Dims joined(const Dims& tail) const {
    Dims both = *this;
    for (int64_t value : tail) both.push_back(value);
    return both;
  }
  int64_t product() const {
    uint64_t product = 1;
    for (int64_t value : *this) product *= value;
    return static_cast<int64_t>(product);
  }
  Digest digest() const {
    Digest digest = size_;
    for (int64_t value : *this) digest = mix(digest, value);
    return digest;
  }

  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  /// As Python prints a tuple.
  std::string str() const;

 private:
  [[noreturn]] static void refuse_more();

  int size_ = 0;
  int64_t values_[kMaxDims];
};

Dims contiguous_strides(const Dims& shape);
bool is_contiguous(const Dims& shape, const Dims& strides);

/// Turns an axis that may count from the end into one in [0, ndim), or throws an IndexError.
/// A tensor of no dimensions accepts 0 and -1.
int wrap_axis(const char* op, int64_t axis, int ndim);

}  // namespace plait
