#include "transport/strided_copy.h"

#include <cstring>

#include "kernels/elementwise.h"

namespace plait {
namespace {

/// Walks a view in row-major order, a run of evenly spaced elements at a time.
class Runs {
 public:
  Runs(const View& view, int64_t first) : at_(view.data) {
    // Axes that continue each other become one, so that runs are as long as they can be.
    for (int axis = 0; axis < view.ndim(); ++axis) {
      if (view.shape[axis] == 1) continue;
      const int64_t step = view.strides[axis] * size_of(view.dtype);
      if (!sizes_.empty() && steps_.back() == step * view.shape[axis]) {
        sizes_.back() *= view.shape[axis];
        steps_.back() = step;
      } else {
        sizes_.push_back(view.shape[axis]);
        steps_.push_back(step);
      }
    }
    if (sizes_.empty()) {
      sizes_.push_back(1);
      steps_.push_back(size_of(view.dtype));
    }
    index_ = sizes_;
    std::ranges::fill(index_, 0);
    for (int axis = sizes_.size() - 1; axis >= 0 && first != 0; --axis) {
      index_[axis] = first % sizes_[axis];
      first /= sizes_[axis];
      offset_ += index_[axis] * steps_[axis];
    }
  }

  std::byte* data() const { return at_ + offset_; }
  /// In bytes.
  int64_t step() const { return steps_.back(); }
  int64_t length() const { return sizes_.back() - index_.back(); }

  /// By no more than `length()`.
  void advance(int64_t count) {
    index_.back() += count;
    offset_ += count * step();
    for (int axis = sizes_.size() - 1; axis > 0 && index_[axis] == sizes_[axis]; --axis) {
      offset_ += steps_[axis - 1] - sizes_[axis] * steps_[axis];
      index_[axis] = 0;
      ++index_[axis - 1];
    }
  }

 private:
  std::byte* at_;
  int64_t offset_ = 0;
  Dims sizes_, steps_, index_;
};

template <size_t kSize>
void copy_spaced(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, kSize);
}

void copy_run(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
              int64_t count, int64_t size) {
  if (from_step == size && to_step == size) {
    std::memcpy(to, from, count * size);
    return;
  }
  const auto copy = size == 1   ? copy_spaced<1>
                    : size == 2 ? copy_spaced<2>
                    : size == 4 ? copy_spaced<4>
                                : copy_spaced<8>;
  copy(from, from_step, to, to_step, count);
}

/// Calls `visit(runs, done, length)` for each run of the range.
template <class Visit>
void for_each_run(const View& view, int64_t first, int64_t count, Visit visit) {
  Runs runs(view, first);
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(runs.length(), count - done);
    visit(runs, done, length);
    runs.advance(length);
    done += length;
  }
}

}  // namespace

void copy_to_dense(const View& from, int64_t first, int64_t count, std::byte* to) {
  const int64_t size = size_of(from.dtype);
  if (from.is_contiguous()) return void(std::memcpy(to, from.data + first * size, count * size));
  for_each_run(from, first, count, [&](const Runs& runs, int64_t done, int64_t length) {
    copy_run(runs.data(), runs.step(), to + done * size, size, length, size);
  });
}

void copy_from_dense(const std::byte* from, const View& to, int64_t first, int64_t count) {
  const int64_t size = size_of(to.dtype);
  if (to.is_contiguous()) return void(std::memcpy(to.data + first * size, from, count * size));
  for_each_run(to, first, count, [&](const Runs& runs, int64_t done, int64_t length) {
    copy_run(from + done * size, size, runs.data(), runs.step(), length, size);
  });
}

void reduce_from_dense(Reduction reduction, const View& base, const std::byte* from, const View& to,
                       int64_t first, int64_t count) {
  constexpr int64_t kShortRun = 64, kScratchBytes = 8192;
  const int64_t size = size_of(to.dtype);
  if (base.is_contiguous() && to.is_contiguous()) {
    const int64_t at = first * size;
    return kernels::combine(reduction, to.dtype, base.data + at, from, to.data + at, count);
  }
  Runs in(base, first), out(to, first);
  const auto has_long_runs = [&](const View& view, const Runs& runs) {
    return runs.step() == size &&
           (runs.length() >= count || view.ndim() == 0 || view.shape.back() >= kShortRun);
  };
  if (has_long_runs(base, in) && has_long_runs(to, out)) {
    for (int64_t done = 0; done < count;) {
      const int64_t length = std::min({in.length(), out.length(), count - done});
      kernels::combine(reduction, to.dtype, in.data(), from + done * size, out.data(), length);
      in.advance(length);
      out.advance(length);
      done += length;
    }
    return;
  }
  alignas(64) std::byte scratch[kScratchBytes];
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(kScratchBytes / size, count - done);
    copy_to_dense(base, first + done, length, scratch);
    kernels::combine(reduction, to.dtype, scratch, from + done * size, scratch, length);
    copy_from_dense(scratch, to, first + done, length);
    done += length;
  }
}

}  // namespace plait
