#include "kernels/convolution.h"

#include "kernels/cpu/dense.h"
#include "kernels/cpu/direct_convolution.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/parallel.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace {

/// Whether each output reads exactly the input at its own position.
bool is_pointwise(const Convolution& convolution) {
  return std::ranges::all_of(convolution.slides, [](const Slide& slide) {
    return slide.size == 1 && slide.stride == 1 && slide.padding == 0;
  });
}

/// The outputs [first, last) whose element `tap` of the window is not padding. Output i reads the
/// input at `origin` + i * stride.
struct Reading {
  Reading(const Slide& slide, int64_t tap, int64_t inputs, int64_t outputs)
      : origin(tap * slide.dilation - slide.padding),
        first(divide_up(std::max<int64_t>(-origin, 0), slide.stride)),
        last(std::min(outputs, divide_up(std::max<int64_t>(inputs - origin, 0), slide.stride))) {}

  int64_t origin, first, last;
};

/// A convolution as a matrix product for each image and group. The patches matrix has a row for
/// each weight of a filter and a column for each position of the output.
template <class T>
class PatchProduct {
 public:
  explicit PatchProduct(const ConvolutionCall<T>& call)
      : call_(call),
        groups_(call.convolution.groups),
        filters_(call.y_shape[1] / groups_),
        taps_(extent(call.weight_shape, 1, 4)),
        positions_(extent(call.y_shape, 2, 4)),
        image_size_(extent(call.x_shape, 1, 4) / groups_),
        unfolds_(!is_pointwise(call.convolution)),
        patches_(unfolds_ ? taps_ * positions_ : 0) {}

  void run() const {
    for (int64_t item = 0; item < call_.x_shape[0] * groups_; ++item) {
      const int64_t group = item % groups_;
      T* const x = call_.x + item * image_size_;
      T* const weight = call_.weight + group * filters_ * taps_;
      T* const y = call_.y + item * filters_ * positions_;
      const auto filters = Matrix<T>::dense(weight, filters_, taps_);
      const auto outputs = Matrix<T>::dense(y, filters_, positions_);
      if (call_.pass == Pass::kOutput) {
        gemm(filters, unfolded(x), start_with_bias(group, y), y);
      } else if (call_.pass == Pass::kWeightGrad) {
        gemm<T>(outputs, unfolded(x).transposed(), item < groups_ ? nullptr : weight, weight);
      } else {
        gemm<T>(filters.transposed(), outputs, nullptr, unfolds_ ? patches_.data() : x);
        if (unfolds_) fold_into(x);
      }
    }
  }

 private:
  const T* start_with_bias(int64_t group, T* y) const {
    if (call_.bias == nullptr) return nullptr;
    for (int64_t i = 0; i < filters_; ++i) {
      std::fill_n(y + i * positions_, positions_, call_.bias[group * filters_ + i]);
    }
    return y;
  }

  /// Calls `visit(patch_element, image_element)` for every element of a patch but the padding.
  template <class Visit>
  void each_reading(T* image, const Visit& visit) const {
    const Slide down = call_.convolution.slides[0], across = call_.convolution.slides[1];
    const int64_t height = call_.x_shape[2], width = call_.x_shape[3];
    const int64_t window = down.size * across.size, output_width = call_.y_shape[3];
    parallel_for(taps_ / window, window * positions_, [&](int64_t first, int64_t last) {
      for (int64_t tap = first * window; tap < last * window; ++tap) {
        const Reading rows(down, tap % window / across.size, height, call_.y_shape[2]);
        const Reading columns(across, tap % across.size, width, output_width);
        for (int64_t p = rows.first; p < rows.last; ++p) {
          T* const patch = patches_.data() + tap * positions_ + p * output_width;
          T* const line = image + (tap / window * height + rows.origin + p * down.stride) * width;
          for (int64_t q = columns.first; q < columns.last; ++q) {
            visit(patch[q], line[columns.origin + q * across.stride]);
          }
        }
      }
    });
  }

  Matrix<T> unfolded(T* image) const {
    if (!unfolds_) return Matrix<T>::dense(image, taps_, positions_);
    std::fill_n(patches_.data(), taps_ * positions_, T(0));
    each_reading(image, [](T& patch, T pixel) { patch = pixel; });
    return Matrix<T>::dense(patches_.data(), taps_, positions_);
  }

  void fold_into(T* image) const {
    std::fill_n(image, image_size_, T(0));
    each_reading(image, [](T patch, T& pixel) { pixel += patch; });
  }

  const ConvolutionCall<T>& call_;
  int64_t groups_, filters_, taps_, positions_, image_size_;
  bool unfolds_;
  Scratch<T> patches_;
};

/// oneDNN's direct convolution copies all three tensors to or from its own layouts. These cases,
/// measured on the layers of ResNet-50, are faster as products of what is already in memory.
bool prefers_products(const ConvolutionCall<float>& call) {
  if (call.convolution.groups > 1) return false;
  const int64_t positions = extent(call.y_shape, 2, 4);
  const bool is_small_image = positions <= 64;
  if (call.pass == Pass::kWeightGrad && is_small_image && positions >= 16) return true;
  if (call.pass == Pass::kInputGrad && call.x_shape[1] <= 4) return true;
  return is_pointwise(call.convolution) && (!is_small_image || call.x_shape[0] == 1);
}

template <class T>
void convolve_dense(const ConvolutionCall<T>& call) {
  if constexpr (std::is_same_v<T, float>) {
    if (!prefers_products(call) && convolve_directly(call)) return;
  }
  PatchProduct<T>(call).run();
}

void convolve_now(Pass pass, const Convolution& convolution, const View& x, const View& weight,
                  const View& y, const std::optional<View>& bias = {}) {
  if (x.numel() == 0 || weight.numel() == 0 || y.numel() == 0) {
    if (!bias)
      return fill_now(0, pass == Pass::kOutput ? y : pass == Pass::kInputGrad ? x : weight);
    return copy_now(
        {bias->data, bias->dtype, bias->shape.joined({1, 1}), bias->strides.joined({0, 0})}, y);
  }
  with_floating_type(x.dtype, [&]<class T>() {
    const Output<T> dense_x(x), dense_weight(weight), dense_y(y);
    const Output<T>& result = pass == Pass::kOutput      ? dense_y
                              : pass == Pass::kInputGrad ? dense_x
                                                         : dense_weight;
    for (const Output<T>* tensor : {&dense_x, &dense_weight, &dense_y}) {
      if (tensor != &result) tensor->read();
    }
    std::optional<Input<T>> dense_bias;
    if (bias) dense_bias.emplace(*bias);
    convolve_dense<T>({pass, convolution, x.shape, weight.shape, y.shape, dense_x.data(),
                       dense_weight.data(), dense_y.data(), bias ? dense_bias->data() : nullptr});
    result.write();
  });
}

}  // namespace

void cpu::convolve(Stream& stream, const Convolution& convolution, const View& x,
                   const View& weight, const std::optional<View>& bias, const View& y) {
  stream.run([=] { convolve_now(Pass::kOutput, convolution, x, weight, y, bias); });
}

void cpu::convolve_input_grad(Stream& stream, const Convolution& convolution, const View& dy,
                              const View& weight, const View& dx) {
  stream.run([=] { convolve_now(Pass::kInputGrad, convolution, dx, weight, dy); });
}

void cpu::convolve_weight_grad(Stream& stream, const Convolution& convolution, const View& dy,
                               const View& x, const View& dweight) {
  stream.run([=] { convolve_now(Pass::kWeightGrad, convolution, x, dweight, dy); });
}

}  // namespace plait::kernels
