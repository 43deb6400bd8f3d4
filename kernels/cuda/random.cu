#include "kernels/cuda/elements.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/random_words.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/strided.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

/// The elements of a region, each with its row-major index in the whole tensor.
struct Region {
  Region(const Window& window, const View& out) : elements(walk(window, out)), dtype(out.dtype) {
    const Dims strides = contiguous_strides(window.whole);
    for (int axis = 0; axis < out.ndim(); ++axis) origin += window.offset[axis] * strides[axis];
  }

  /// In a view of single bytes, an offset is an index.
  static Walk walk(const Window& window, const View& out) {
    const View indices{nullptr, DType::kUInt8, out.shape, contiguous_strides(window.whole)};
    return {&out, &indices};
  }

  struct Element {
    std::byte* at;
    int64_t index;
  };
  __device__ Element operator[](int64_t position) const {
    const auto [offset, index] = elements.offsets(position);
    return {elements.start[0] + offset, origin + index};
  }

  Strided<2> elements;
  DType dtype;
  int64_t origin = 0;
};

template <class T>
struct Uniform {
  static constexpr int kWords = kUniformWords<T>;

  __device__ T operator()(const uint32_t* words, DType dtype) const {
    const auto rounded = [&](T value) {
      if (dtype == DType::kFloat16) return cast<T>(cast<Float16>(value));
      return dtype == DType::kBFloat16 ? cast<T>(cast<BFloat16>(value)) : value;
    };
    const T value = rounded(uniform_value<T>(words, low, high));
    return value >= rounded(T(high)) ? T(low) : value;
  }

  double low, high;
};

template <class T>
struct Normal {
  static constexpr int kWords = kNormalWords<T>;

  __device__ T operator()(const uint32_t* words, DType) const {
    return normal_value<T>(words, T(mean), T(deviation));
  }

  double mean, deviation;
};

struct Integers {
  static constexpr int kWords = kIntegerWords;

  __device__ int64_t operator()(const uint32_t* words, DType) const {
    return integer_value(words, low, high);
  }

  int64_t low, high;
};

template <class Make>
__global__ void draw_each(const __grid_constant__ Region region, RandomWords random, Make make) {
  for (int64_t position : thread_range(region.elements.count)) {
    const auto [at, index] = region[position];
    store(at, region.dtype, make(random.of<Make::kWords>(index).data(), region.dtype));
  }
}

template <class Make>
void generate(Stream& stream, const RandomWords& random, const Make& make, const Window& window,
              const View& out) {
  launch(stream, Grid::of_threads(out.numel()), draw_each<Make>, Region(window, out), random, make);
}

/// With `in_runs`, the elements of each pack are neighbours in the whole tensor too.
template <class S, class T = Computed<S>>
__global__ void drop_packs(const __grid_constant__ Region region, bool in_runs, RandomWords random,
                           Dropping<T> dropping, const S* x, S* out) {
  constexpr int kSize = kPackSize<S>;
  const int64_t count = region.elements.count;
  for (int64_t pack : thread_range(divide_up(count, kSize))) {
    const int64_t first = pack * kSize, index = region[first].index;
    if (in_runs && kSize % 4 == 0 && index % 4 == 0) {
      Values<S> values = load_pack(x, first, count);
      PLAIT_UNROLL
      for (int block = 0; block < kSize / 4; ++block) {
        const std::array<uint32_t, 4> words = random.block(index / 4 + block);
        PLAIT_UNROLL
        for (int i = 0; i < 4; ++i) values[4 * block + i] *= dropping.factor(words[i]);
      }
      store_pack(out, first, count, values);
      continue;
    }
    PLAIT_NO_UNROLL
    for (int64_t i = first; i < std::min(first + kSize, count); ++i) {
      out[i] = cast<S>(cast<T>(x[i]) * dropping.factor(random.of<1>(region[i].index)[0]));
    }
  }
}

}  // namespace
}  // namespace cuda

void cuda::uniform(Stream& stream, Draw draw, double low, double high, const Window& window,
                   const View& out) {
  with_floating_type(out.dtype, [&]<class T>() {
    generate(stream, {draw, Distribution::kUniform}, Uniform<T>{low, high}, window, out);
  });
}

void cuda::normal(Stream& stream, Draw draw, double mean, double deviation, const Window& window,
                  const View& out) {
  with_floating_type(out.dtype, [&]<class T>() {
    generate(stream, {draw, Distribution::kNormal}, Normal<T>{mean, deviation}, window, out);
  });
}

void cuda::integers(Stream& stream, Draw draw, int64_t low, int64_t high, const Window& window,
                    const View& out) {
  generate(stream, {draw, Distribution::kIntegers}, Integers{low, high}, window, out);
}

void cuda::dropout(Stream& stream, Draw draw, double p, const Window& window, const View& x,
                   const View& out) {
  const Input values(stream, x);
  const Walk walk = Region::walk(window, out);
  with_stored_floating_type(x.dtype, [&]<class S>() {
    const bool in_runs =
        walk.steps()[1] == 1 && (walk.axis_count == 1 || walk.axes[0].size % kPackSize<S> == 0);
    launch(stream, Grid::of_threads(divide_up(out.numel(), kPackSize<S>)), drop_packs<S>,
           Region(window, out), in_runs, RandomWords(draw, Distribution::kDropout),
           Dropping<Computed<S>>(p), values.as<S>(), out.as<S>());
  });
}

}  // namespace plait::kernels
