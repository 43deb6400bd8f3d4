#include <cmath>

#include "kernels/batch_norm_math.h"
#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/strided.h"
#include "kernels/cuda/teams.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

/// A team adds up at most this many packs of a channel.
constexpr int64_t kPartPacks = 4096;

/// A strided vector with a value for each channel. One that is absent reads as zeros.
struct Vector {
  Vector() = default;
  Vector(const View& x)
      : data(x.data),
        step(x.strides.back() * size_of(x.dtype)),
        dtype(x.dtype) {}  // NOLINT(google-explicit-constructor)
  Vector(const std::optional<View>& x)
      : Vector(x ? Vector(*x) : Vector()) {}  // NOLINT(google-explicit-constructor)
  static Vector row(const View& sums, int index) { return sums.sliced(0, index, 1); }

  /// T is the type of the statistics that it holds.
  template <class T>
  __device__ T get(int64_t c) const {
    return data == nullptr ? 0 : *reinterpret_cast<const T*>(data + c * step);
  }
  __device__ double any(int64_t c) const {
    return data == nullptr ? 0 : load<double>(data + c * step, dtype);
  }
  __device__ void set(int64_t c, double value) const { store(data + c * step, dtype, value); }

  std::byte* data = nullptr;
  int64_t step = 0;
  DType dtype = DType::kFloat32;
};

struct Moments {
  Moments() = default;
  explicit Moments(const ChannelMoments& moments)
      : mean(moments.mean), variance(moments.variance), epsilon(moments.epsilon) {}

  template <class T>
  __device__ T rstd(int64_t c) const {
    return 1 / std::sqrt(variance.get<T>(c) + static_cast<T>(epsilon));
  }

  Vector mean, variance;
  double epsilon = 0;
};

/// A dense tensor as planes, each one channel of one sample, which are cut into packs.
struct Planes {
  Planes(const View& x)  // NOLINT(google-explicit-constructor)
      : samples(x.shape[0]),
        length(extent(x.shape, 2, x.ndim())),
        channels(x.shape[1]),
        packs(divide_up(length * size_of(x.dtype), kPackBytes)) {}

  int64_t samples, length;
  Divisor channels, packs;
};

/// Where the totals of the channels go. Those of a gradient are scaled to be about unit values.
struct Totals {
  __device__ void set(int64_t c, SumPair sums) const {
    const bool scales = moments.variance.data != nullptr;
    first.set(c, sums.first);
    second.set(c, scales ? sums.second / std::sqrt(moments.variance.any(c) + moments.epsilon)
                         : sums.second);
  }

  Vector first, second;
  Moments moments;
};

/// Adds up d and d * (x - centre), where d is dy, or without that x - centre. With one part for
/// each channel it writes the totals, and otherwise `partials`.
template <class S>
__global__ void __launch_bounds__(kMaxTeamSize)
    sum_parts(const S* dy, const S* x, const __grid_constant__ Planes planes, int64_t parts,
              SumPair* partials, const __grid_constant__ Totals totals) {
  const int64_t channels = planes.channels.value(), all = planes.samples * planes.packs.value();
  each_team_row(channels * parts, [&](int64_t row, bool is_real) {
    const auto [part, c] = planes.channels.divide(row);
    const double centre = totals.moments.mean.template get<Computed<S>>(c);
    SumPair sums;
    for (int64_t i : Range{part * kPartPacks + threadIdx.x, std::min(all, (part + 1) * kPartPacks),
                           blockDim.x}) {
      const auto [sample, pack] = planes.packs.divide(i);
      const int64_t start = (sample * channels + c) * planes.length, column = pack * kPackSize<S>;
      const Values<S> values = load_pack(x + start, column, planes.length);
      const Values<S> grads = dy == nullptr ? values : load_pack(dy + start, column, planes.length);
      PLAIT_UNROLL
      for (int j = 0; j < kPackSize<S>; ++j) {
        const double centred = values[j] - centre, d = dy == nullptr ? centred : grads[j];
        if (column + j < planes.length) sums = sums + SumPair{d, d * centred};
      }
    }
    sums = {team_sum(sums.first), team_sum(sums.second)};
    if (!is_real || threadIdx.x != 0) return;
    if (parts == 1) return totals.set(c, sums);
    partials[row] = sums;
  });
}

__global__ void join_parts(const SumPair* partials, int64_t channels, int64_t parts,
                           const __grid_constant__ Totals totals) {
  for (int64_t c : thread_range(channels)) {
    SumPair sums;
    PLAIT_NO_UNROLL
    for (int64_t part = 0; part < parts; ++part) sums = sums + partials[part * channels + c];
    totals.set(c, sums);
  }
}

void sum_channels(Stream& stream, const View* dy, const View& x, const Moments& moments,
                  const View& sums) {
  if (x.numel() == 0) return kernels::fill(stream, 0, sums);
  const Input values(stream, x);
  std::optional<Input> grads;
  if (dy != nullptr) grads.emplace(stream, *dy);
  const Planes planes(x);
  const Totals totals{Vector::row(sums, 0), Vector::row(sums, 1), moments};
  const int64_t channels = x.shape[1], packs = planes.samples * planes.packs.value();
  const int64_t parts = divide_up(packs, kPartPacks);
  const Scratch<SumPair> partials(stream, parts == 1 ? 0 : channels * parts);
  with_stored_floating_type(x.dtype, [&]<class S>() {
    launch(stream, team_grid(channels * parts, std::min(packs, kPartPacks)), sum_parts<S>,
           grads ? grads->as<S>() : nullptr, values.as<S>(), planes, parts, partials.data(),
           totals);
  });
  if (parts > 1)
    launch(stream, Grid::of_threads(channels), join_parts, partials.data(), channels, parts,
           totals);
}

/// What each channel is mapped with. Without `centres`, nothing is subtracted from it.
struct Mapping {
  Moments moments;
  Vector weight, bias, grad_sums, unit_sums;
  bool centres;
  double share;  ///< Of one value in a sum.
};

/// The line of each channel on `a`; or with `x`, the gradient of that for dy = a.
template <class S>
__global__ void map_channels(const S* a, const S* x, S* out, const __grid_constant__ Planes planes,
                             int64_t count, const __grid_constant__ Mapping with) {
  using T = Computed<S>;
  for (int64_t i : thread_range(count)) {
    const auto [plane, pack] = planes.packs.divide(i);
    const int64_t c = planes.channels.divide(plane).remainder;
    const int64_t start = plane * planes.length, column = pack * kPackSize<S>;
    Values<S> values = load_pack(a + start, column, planes.length);
    const T mean = with.centres ? with.moments.mean.get<T>(c) : 0;
    const T rstd = with.moments.rstd<T>(c), scale = rstd * with.weight.get<T>(c);
    if (x == nullptr) {
      const ChannelLine<T> line{mean, scale, with.bias.get<T>(c)};
      PLAIT_UNROLL
      for (int j = 0; j < kPackSize<S>; ++j) values[j] = line(values[j]);
    } else {
      const auto share = static_cast<T>(with.share);
      const ChannelSlope<T> grad{mean, scale, with.grad_sums.get<T>(c) * share,
                                 with.unit_sums.get<T>(c) * share * rstd};
      const Values<S> inputs = load_pack(x + start, column, planes.length);
      PLAIT_UNROLL
      for (int j = 0; j < kPackSize<S>; ++j) values[j] = grad(values[j], inputs[j]);
    }
    store_pack(out + start, column, planes.length, values);
  }
}

void map_planes(Stream& stream, const View& a, const View* x, const Mapping& mapping,
                const View& out) {
  if (out.numel() == 0) return;
  const Input values(stream, a);
  std::optional<Input> inputs;
  if (x != nullptr) inputs.emplace(stream, *x);
  const Planes planes(a);
  const int64_t count = planes.samples * planes.channels.value() * planes.packs.value();
  with_stored_floating_type(a.dtype, [&]<class S>() {
    launch(stream, Grid::of_threads(count), map_channels<S>, values.as<S>(),
           inputs ? inputs->as<S>() : nullptr, out.as<S>(), planes, count, mapping);
  });
}

__global__ void finish_moments(Vector sums, Vector squares, Vector centres, int64_t count,
                               int64_t channels, Vector means, Vector variances) {
  for (int64_t c : thread_range(channels)) {
    const SumPair moments =
        moments_of({sums.get<double>(c), squares.get<double>(c)}, centres.any(c), count);
    means.set(c, moments.first);
    variances.set(c, moments.second);
  }
}

__global__ void blend_vectors(Vector running, Vector observed, double kept, double taken,
                              int64_t channels, Vector out) {
  for (int64_t c : thread_range(channels))
    out.set(c, running.any(c) * kept + observed.any(c) * taken);
}

}  // namespace
}  // namespace cuda

void cuda::channel_sums(Stream& stream, const View& x, const std::optional<View>& centre,
                        const View& sums) {
  Moments about;
  about.mean = centre;
  sum_channels(stream, nullptr, x, about, sums);
}

void cuda::channel_moments(Stream& stream, const View& sums, const std::optional<View>& centre,
                           int64_t count, const View& mean, const View& variance) {
  if (mean.numel() == 0) return;
  launch(stream, Grid::of_threads(mean.numel()), finish_moments, Vector::row(sums, 0),
         Vector::row(sums, 1), centre, count, mean.numel(), mean, variance);
}

void cuda::batch_norm(Stream& stream, const View& x, const ChannelMoments& moments,
                      const View& weight, const View& bias, const View& y) {
  if (y.numel() == 0 || cudnn::batch_norm(stream, x, moments, weight, bias, y)) return;
  map_planes(stream, x, nullptr, {Moments(moments), weight, bias, {}, {}, true, 0}, y);
}

void cuda::batch_norm_sums(Stream& stream, const View& dy, const View& x,
                           const ChannelMoments& moments, const View& sums) {
  sum_channels(stream, &dy, x, Moments(moments), sums);
}

void cuda::batch_norm_grad(Stream& stream, const View& dy, const View& x,
                           const ChannelMoments& moments, const View& weight,
                           const std::optional<View>& sums, int64_t count, const View& dx) {
  if (dx.numel() == 0) return;
  Mapping mapping{Moments(moments), weight, {}, {}, {}, sums.has_value(), 1.0 / count};
  if (sums) {
    mapping.grad_sums = Vector::row(*sums, 0);
    mapping.unit_sums = Vector::row(*sums, 1);
  }
  map_planes(stream, dy, sums ? &x : nullptr, mapping, dx);
}

void cuda::blend(Stream& stream, const View& running, const View& observed, double kept,
                 double taken, const View& out) {
  launch(stream, Grid::of_threads(out.numel()), blend_vectors, running, observed, kept, taken,
         out.numel(), out);
}

}  // namespace plait::kernels
