// Convolution is cuDNN's. The kernel here, a thread for each result, takes what it declines.

#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/elements.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/scratch.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

using cudnn::Pass;

/// A dense tensor of four axes.
struct Images {
  struct Index {
    int64_t image, channel, row, column;
  };

  explicit Images(const View& x)
      : elements(x),
        count(x.shape[0]),
        channels(x.shape[1]),
        rows(x.shape[2]),
        columns(x.shape[3]) {}

  __device__ Index index_of(int64_t i) const {
    const int64_t plane = i / columns / rows;
    return {plane / channels, plane % channels, i / columns % rows, i % columns};
  }
  __device__ bool holds(int64_t row, int64_t column) const {
    return row >= 0 && row < rows && column >= 0 && column < columns;
  }
  __device__ double operator[](const Index& at) const {
    return elements.get<double>(((at.image * channels + at.channel) * rows + at.row) * columns +
                                at.column);
  }

  Elements elements;
  int64_t count, channels, rows, columns;
};

struct DirectConvolution {
  __device__ static int64_t input_of(const Slide& slide, int64_t output, int64_t tap) {
    return output * slide.stride - slide.padding + tap * slide.dilation;
  }
  /// Negative if no output reads `input` with this tap.
  __device__ static int64_t output_of(const Slide& slide, int64_t input, int64_t tap) {
    const int64_t start = input + slide.padding - tap * slide.dilation;
    return start % slide.stride == 0 ? start / slide.stride : -1;
  }
  /// The sum of `term(i, row, column)` over a box.
  template <class Term>
  __device__ static double sum(int64_t count, const Images& plane, const Term& term) {
    double total = 0;
    PLAIT_NO_UNROLL
    for (int64_t i = 0; i < count; ++i) {
      PLAIT_NO_UNROLL
      for (int64_t row = 0; row < plane.rows; ++row) {
        PLAIT_NO_UNROLL
        for (int64_t column = 0; column < plane.columns; ++column) total += term(i, row, column);
      }
    }
    return total;
  }

  __device__ double output(const Images::Index& at) const {
    const int64_t first = at.channel / group_filters * weight.channels;
    const double start = bias.data == nullptr ? 0 : bias.get<double>(at.channel);
    return start + sum(weight.channels, weight, [&](int64_t c, int64_t a, int64_t b) {
             const int64_t h = input_of(down, at.row, a), w = input_of(across, at.column, b);
             return x.holds(h, w) ? x[{at.image, first + c, h, w}] * weight[{at.channel, c, a, b}]
                                  : 0;
           });
  }
  __device__ double input_grad(const Images::Index& at) const {
    const int64_t first = at.channel / weight.channels * group_filters,
                  c = at.channel % weight.channels;
    return sum(group_filters, weight, [&](int64_t o, int64_t a, int64_t b) {
      const int64_t p = output_of(down, at.row, a), q = output_of(across, at.column, b);
      return y.holds(p, q) ? y[{at.image, first + o, p, q}] * weight[{first + o, c, a, b}] : 0;
    });
  }
  __device__ double weight_grad(const Images::Index& at) const {
    const int64_t c = at.image / group_filters * weight.channels + at.channel;
    return sum(y.count, y, [&](int64_t n, int64_t p, int64_t q) {
      const int64_t h = input_of(down, p, at.row), w = input_of(across, q, at.column);
      return x.holds(h, w) ? x[{n, c, h, w}] * y[{n, at.image, p, q}] : 0;
    });
  }

  Images x, weight, y;
  Elements bias;
  Slide down, across;
  int64_t group_filters;
};

__global__ void convolve_directly(const __grid_constant__ DirectConvolution c, Pass pass,
                                  const __grid_constant__ Images out, int64_t count) {
  for (int64_t i : thread_range(count)) {
    const Images::Index at = out.index_of(i);
    out.elements.set(i, pass == Pass::kForward     ? c.output(at)
                        : pass == Pass::kInputGrad ? c.input_grad(at)
                                                   : c.weight_grad(at));
  }
}

void run_pass(Stream& stream, Pass pass, const Convolution& convolution, const View& x,
              const View& weight, const std::optional<View>& bias, const View& y) {
  const View& out = pass == Pass::kForward ? y : pass == Pass::kInputGrad ? x : weight;
  if (out.numel() == 0) return;
  if (x.numel() > 0 && y.numel() > 0 &&
      cudnn::convolve(stream, pass, convolution.slides, x, weight, bias, y)) {
    return;
  }
  // The output is dense, so it is not read.
  const Input xs(stream, x), weights(stream, weight), ys(stream, y);
  std::optional<Input> biases;
  const DirectConvolution direct{Images(xs.view()),
                                 Images(weights.view()),
                                 Images(ys.view()),
                                 bias ? biases.emplace(stream, *bias).view() : View(),
                                 convolution.slides[0],
                                 convolution.slides[1],
                                 weight.shape[0] / convolution.groups};
  launch(stream, Grid::of_threads(out.numel()), convolve_directly, direct, pass, Images(out),
         out.numel());
}

}  // namespace
}  // namespace cuda

void cuda::convolve(Stream& stream, const Convolution& convolution, const View& x,
                    const View& weight, const std::optional<View>& bias, const View& y) {
  run_pass(stream, Pass::kForward, convolution, x, weight, bias, y);
}

void cuda::convolve_input_grad(Stream& stream, const Convolution& convolution, const View& dy,
                               const View& weight, const View& dx) {
  run_pass(stream, Pass::kInputGrad, convolution, dx, weight, std::nullopt, dy);
}

void cuda::convolve_weight_grad(Stream& stream, const Convolution& convolution, const View& dy,
                                const View& x, const View& dweight) {
  run_pass(stream, Pass::kWeightGrad, convolution, x, dweight, std::nullopt, dy);
}

}  // namespace plait::kernels
