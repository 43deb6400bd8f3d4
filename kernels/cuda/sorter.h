#pragma once

#include "kernels/cuda/scratch.h"

namespace plait::kernels::cuda {

/// Pairs of a key and a value on the device, which the caller's kernels write and read.
class Sorter {
 public:
  Sorter(Stream& stream, int64_t count)
      : stream_(stream), count_(count), keys_(stream, 2 * count), values_(stream, 2 * count) {}

  /// Sorts stably by the keys' bits in [first_bit, end_bit). The pairs may move to other memory.
  void sort(int first_bit, int end_bit);

  uint64_t* keys() const { return keys_.data() + half_ * count_; }
  int64_t* values() const { return values_.data() + half_ * count_; }

 private:
  Stream& stream_;
  int64_t count_;
  Scratch<uint64_t> keys_;
  Scratch<int64_t> values_;
  int half_ = 0;
};

}  // namespace plait::kernels::cuda
