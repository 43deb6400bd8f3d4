#include "kernels/cpu/patches.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/simd.h"
#include "kernels/walk.h"

namespace plait::kernels {
namespace {

bool stays_in_place(const Slide& slide) {
  return slide.size == 1 && slide.stride == 1 && slide.padding == 0;
}

}  // namespace

template <class T>
Patches<T>::Patches(const ConvolutionCall<T>& call)
    : slides_(call.convolution.slides),
      x_shape_(call.x_shape),
      y_shape_(call.y_shape),
      is_pointwise_(std::ranges::all_of(slides_, stays_in_place)) {
  const auto [down, across] = slides_;
  if (const int64_t width = x_shape_[3];
      stays_in_place(across) && (down.stride == 1 || width == 1)) {
    // A window that only moves down sees an image as one long line, which makes long runs.
    slides_ = {across, {down.size, down.stride, down.padding * width, down.dilation * width}};
    x_shape_ = {x_shape_[0], x_shape_[1], 1, extent(x_shape_, 2, 4)};
    y_shape_ = {y_shape_[0], y_shape_[1], 1, extent(y_shape_, 2, 4)};
  }
  down_ = readings(slides_[0], x_shape_[2], y_shape_[2]);
  across_ = readings(slides_[1], x_shape_[3], y_shape_[3]);
}

template <class T>
auto Patches<T>::readings(const Slide& slide, int64_t inputs, int64_t outputs)
    -> std::vector<Reading> {
  std::vector<Reading> all;
  for (int64_t place = 0; place < slide.size; ++place) {
    const int64_t origin = place * slide.dilation - slide.padding;
    const auto first_to_reach = [&](int64_t input) {
      return std::min(outputs, divide_up(std::max<int64_t>(input - origin, 0), slide.stride));
    };
    all.push_back({origin, first_to_reach(0), first_to_reach(inputs)});
  }
  return all;
}

template <class T>
template <class Visit>
void Patches<T>::each_run(const Extent& block, const Visit& visit) const {
  const int64_t height = y_shape_[2], width = y_shape_[3], end = block.column + block.columns;
  const int64_t first_line = block.column / width, places = std::min(window(), block.rows);
  for (int64_t row = 0; row < places; ++row) {
    const int64_t channel = (block.row + row) / window(), place = (block.row + row) % window();
    const int64_t channels = divide_up(block.rows - row, window());
    const Reading &down = down_[place / across_.size()], &across = across_[place % across_.size()];
    int64_t image = first_line / height, p = first_line % height;
    for (int64_t line = first_line * width; line < end; line += width) {
      const int64_t first = std::max(across.first, block.column - line);
      const int64_t last = std::min(across.last, end - line);
      if (p >= down.first && p < down.last && first < last) {
        const int64_t plane = image * x_shape_[1] + channel;
        const int64_t h = plane * x_shape_[2] + down.origin + p * slides_[0].stride;
        visit(Run{h * x_shape_[3] + across.origin + first * slides_[1].stride, row,
                  line + first - block.column, channels, last - first});
      }
      if (++p == height) p = 0, ++image;
    }
  }
}

template <class T>
void Patches<T>::unfold(const T* images, const Extent& block, T* out, int64_t stride) const {
  if (slides_[0].padding > 0 || slides_[1].padding > 0) {
    std::memset(out, 0, ((block.rows - 1) * stride + block.columns) * sizeof(T));
  }
  const auto copy = simd().of<T>().copy_rows;
  const int64_t plane = extent(x_shape_, 2, 4);
  each_run(block, [&](const Run& run) {
    copy({run.channels, run.length, images + run.pixel, plane, out + run.row * stride + run.column,
          window() * stride, slides_[1].stride, 1});
  });
}

template <class T>
void Patches<T>::fold(const T* values, int64_t stride, const Extent& block, T* images) const {
  const auto add = simd().of<T>().add_rows;
  const int64_t plane = extent(x_shape_, 2, 4);
  each_run(block, [&](const Run& run) {
    add({run.channels, run.length, values + run.row * stride + run.column, window() * stride,
         images + run.pixel, plane, 1, slides_[1].stride});
  });
}

template class Patches<float>;
template class Patches<double>;

}  // namespace plait::kernels
