#pragma once

// The arithmetic of batch norm, for every device.

#include <cstdint>

namespace plait::kernels {

struct SumPair {
  double first = 0, second = 0;

  constexpr SumPair operator+(SumPair other) const {
    return {first + other.first, second + other.second};
  }
};

/// The mean and the variance, from the sums of x - centre and of its square.
constexpr SumPair moments_of(SumPair sums, double centre, int64_t count) {
  const double offset = sums.first / count, variance = sums.second / count - offset * offset;
  return {centre + offset, variance < 0 ? 0 : variance};
}

/// y = (x - mean) * scale + bias. A folded mean * scale would round away a small variance's digits.
template <class T>
struct ChannelLine {
  T mean, scale, bias;

  constexpr T operator()(T x) const { return (x - mean) * scale + bias; }
};

/// The gradient of x where the moments are those of its batch.
template <class T>
struct ChannelSlope {
  T mean, scale, mean_grad, slope;

  constexpr T operator()(T dy, T x) const { return (dy - mean_grad - (x - mean) * slope) * scale; }
};

}  // namespace plait::kernels
