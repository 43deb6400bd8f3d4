// cuDNN has the plain averages. It gives no index of a maximum, and has no uneven windows.

#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/strided.h"
#include "kernels/pooling_windows.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

/// The last two axes of a dense tensor.
struct Plane {
  struct Place {
    int64_t plane, row, column;
  };

  explicit Plane(const View& x)
      : count(x.numel()), height(x.shape[x.ndim() - 2]), width(x.shape.back()) {}

  __device__ Place place_of(int64_t i) const {
    const auto [rows, column] = width.divide(i);
    const auto [plane, row] = height.divide(rows);
    return {plane, row, column};
  }
  __device__ int64_t start_of(int64_t plane) const {
    return plane * height.value() * width.value();
  }

  int64_t count;
  Divisor height, width;
};

struct Windows {
  __device__ Patch patch(int64_t p, int64_t q) const {
    return {span_of(pooling, 0, p, x.height.value(), y.height.value()),
            span_of(pooling, 1, q, x.width.value(), y.width.value()), x.width.value()};
  }

  Pooling pooling;
  Plane x, y;
};

template <class T>
__global__ void take_maxima(const __grid_constant__ Windows windows, Elements x, Elements y,
                            int64_t* indices) {
  for (int64_t i : thread_range(windows.y.count)) {
    const auto [plane, p, q] = windows.y.place_of(i);
    const int64_t start = windows.x.start_of(plane);
    int64_t best = -1;
    T peak = 0;
    windows.patch(p, q).each([&](int64_t place) {
      const T value = x.get<T>(start + place);
      if (best < 0 || value > peak || value != value) {
        best = place;
        peak = value;
      }
    });
    y.set(i, peak);
    indices[i] = best;
  }
}

__global__ void take_averages(const __grid_constant__ Windows windows, Elements x, Elements y) {
  for (int64_t i : thread_range(windows.y.count)) {
    const auto [plane, p, q] = windows.y.place_of(i);
    const int64_t start = windows.x.start_of(plane);
    const Patch patch = windows.patch(p, q);
    double total = 0;
    patch.each([&](int64_t place) { total += x.get<double>(start + place); });
    y.set(i, total / patch.divisor(windows.pooling));
  }
}

/// Each input collects its shares, so no two threads add to one place.
__global__ void spread_averages(const __grid_constant__ Windows windows, Elements dy, Elements dx) {
  const Plane &x = windows.x, &y = windows.y;
  for (int64_t i : thread_range(x.count)) {
    const auto [plane, row, column] = x.place_of(i);
    const auto rows = readers_of(windows.pooling, 0, row, x.height.value(), y.height.value());
    const auto columns = readers_of(windows.pooling, 1, column, x.width.value(), y.width.value());
    double total = 0;
    PLAIT_NO_UNROLL
    for (int64_t p = rows[0]; p < rows[1]; ++p) {
      PLAIT_NO_UNROLL
      for (int64_t q = columns[0]; q < columns[1]; ++q) {
        total += dy.get<double>(y.start_of(plane) + p * y.width.value() + q) /
                 windows.patch(p, q).divisor(windows.pooling);
      }
    }
    dx.set(i, total);
  }
}

}  // namespace
}  // namespace cuda

void cuda::max_pool(Stream& stream, const Pooling& pooling, const View& x, const View& y,
                    const View& indices) {
  const Input values(stream, x);
  with_compute_type(x.dtype, [&]<class T>() {
    launch(stream, Grid::of_threads(y.numel()), take_maxima<T>, {pooling, Plane(x), Plane(y)},
           values.view(), y, indices.as<int64_t>());
  });
}

void cuda::average_pool(Stream& stream, const Pooling& pooling, const View& x, const View& y) {
  if (y.numel() == 0 || cudnn::average_pool(stream, cudnn::Pass::kForward, pooling, x, y)) return;
  const Input values(stream, x);
  launch(stream, Grid::of_threads(y.numel()), take_averages, {pooling, Plane(x), Plane(y)},
         values.view(), y);
}

void cuda::average_pool_grad(Stream& stream, const Pooling& pooling, const View& dy,
                             const View& dx) {
  if (dy.numel() == 0) return kernels::fill(stream, 0, dx);
  if (cudnn::average_pool(stream, cudnn::Pass::kInputGrad, pooling, dx, dy)) return;
  const Input grads(stream, dy);
  launch(stream, Grid::of_threads(dx.numel()), spread_averages, {pooling, Plane(dx), Plane(dy)},
         grads.view(), dx);
}

}  // namespace plait::kernels
