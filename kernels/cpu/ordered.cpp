// The kernels that depend on the order along one axis: arg_reduce, scan and argsort.

#include <algorithm>

#include "kernels/cpu/dense.h"
#include "kernels/cpu/parallel.h"
#include "kernels/reduce.h"
#include "kernels/reducing.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace {

/// Calls `body(values, count, results, result_count)` for each line of `x` along `axis`.
template <class T, class Result, class Body>
void each_line(const View& x, int axis, const View& out, const Body& body) {
  if (out.numel() == 0) return;
  const View source = as_rows(x, axis), target = as_rows(out, axis);
  const Input<T> values(source);
  const Output<Result> results(target);
  const int64_t count = source.shape.back(), result_count = target.shape.back();
  parallel_for(out.numel() / result_count, 4 * count, [&](int64_t first, int64_t last) {
    for (int64_t line = first; line < last; ++line) {
      body(values.data() + line * count, count, results.data() + line * result_count, result_count);
    }
  });
  results.write();
}

template <class T>
int64_t first_extreme(bool largest, const T* x, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (outdoes(largest, x[i], x[best])) best = i;
  }
  return best;
}

/// Ties go by position, which makes any sort stable.
struct Ranked {
  int64_t key, position;
  bool operator<(const Ranked& other) const {
    return key != other.key ? key < other.key : position < other.position;
  }
};

void sort_first(Ranked* items, int64_t count, int64_t wanted) {
  if (wanted < count / 8) return std::partial_sort(items, items + wanted, items + count);
  std::sort(items, items + count);
}

}  // namespace

void cpu::arg_reduce(Stream& stream, Reduction reduction, const View& x, int axis,
                     const View& out) {
  stream.run([=] {
    with_compute_type(x.dtype, [&]<class T>() {
      each_line<T, int64_t>(x, axis, out, [&](const T* line, int64_t count, int64_t* at, int64_t) {
        *at = first_extreme(reduction == Reduction::kMax, line, count);
      });
    });
  });
}

void cpu::scan(Stream& stream, Reduction reduction, const View& x, int axis, const View& out) {
  stream.run([=] {
    with_compute_type(x.dtype, [&]<class T>() {
      each_line<T, T>(x, axis, out, [&](const T* line, int64_t count, T* totals, int64_t) {
        const bool adds = reduction == Reduction::kSum;
        std::conditional_t<std::is_integral_v<T>, int64_t, double> total = adds ? 0 : 1;
        for (int64_t i = 0; i < count; ++i) {
          total = adds ? total + line[i] : total * line[i];
          totals[i] = static_cast<T>(total);
        }
      });
    });
  });
}

void cpu::argsort(Stream& stream, const View& x, int axis, bool descending, const View& indices) {
  stream.run([=] {
    with_compute_type(x.dtype, [&]<class T>() {
      const auto sort_line = [&](const T* line, int64_t count, int64_t* order, int64_t wanted) {
        const Scratch<Ranked> items(count);
        for (int64_t i = 0; i < count; ++i) {
          items[i] = {descending ? ~sort_key(line[i]) : sort_key(line[i]), i};
        }
        sort_first(items.data(), count, wanted);
        for (int64_t i = 0; i < wanted; ++i) order[i] = items[i].position;
      };
      each_line<T, int64_t>(x, axis, indices, sort_line);
    });
  });
}

}  // namespace plait::kernels
