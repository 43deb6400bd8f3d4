#include "kernels/cuda/launch.h"
#include "kernels/cuda/words.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace cuda {
namespace {

constexpr int kTo = 0, kFrom = 1;

__global__ void move_words(const __grid_constant__ Strided<2> words, int bytes) {
  for (int64_t position : thread_range(words.count)) {
    const auto at = words[position];
    with_word(bytes, [&]<class Word>() {
      *reinterpret_cast<Word*>(at[kTo]) = *reinterpret_cast<const Word*>(at[kFrom]);
    });
  }
}

__global__ void fill_words(const __grid_constant__ Strided<1> words, int bytes, uint64_t bits) {
  for (int64_t position : thread_range(words.count)) {
    std::byte* const at = words[position][0];
    with_word(bytes, [&]<class Word>() {
      if constexpr (sizeof(Word) == kPackBytes) {
        write_aligned(at, Pack<uint64_t, 2>::of(bits));
      } else {
        *reinterpret_cast<Word*>(at) = static_cast<Word>(bits);
      }
    });
  }
}

/// T is the source's compute type, which holds it exactly, so there is only one rounding.
template <class T>
__global__ void convert_each(const __grid_constant__ Strided<2> elements, DType from, DType to) {
  for (int64_t position : thread_range(elements.count)) {
    const auto at = elements[position];
    store(at[kTo], to, load<T>(at[kFrom], from));
  }
}

constexpr int kConverted = kPackSize<Float16>;

/// Between float32, float16 and bfloat16, in aligned groups of kConverted.
__global__ void convert_packs(const __grid_constant__ Strided<2> packs, DType from, DType to) {
  const auto with_type = [](DType dtype, const auto& body) {
    if (dtype == DType::kFloat32) return body.template operator()<float>();
    if (dtype == DType::kFloat16) return body.template operator()<Float16>();
    body.template operator()<BFloat16>();
  };
  for (int64_t position : thread_range(packs.count)) {
    const auto at = packs[position];
    Pack<float, kConverted> values;
    with_type(from, [&]<class S>() {
      values = read_aligned<Pack<S, kConverted>>(at[kFrom]).template as<float>();
    });
    with_type(to, [&]<class S>() { write_aligned(at[kTo], values.as<S>()); });
  }
}

constexpr int kTile = 32, kTileRowsAtOnce = kBlockSize / kTile;

/// Planes that are dense `along` one axis in the target and `across` it in the source.
struct Transposition {
  Strided<2> planes;
  Walk::Axis along, across;
  Divisor tiles_along, tiles_across;
  int bytes;

  constexpr int64_t tile_count() const {
    return planes.count * tiles_along.value() * tiles_across.value();
  }
};

/// A tile is turned in shared memory, so that a warp both reads and writes neighbours.
__global__ void transpose_tiles(const __grid_constant__ Transposition job) {
  __shared__ uint64_t tile[kTile][kTile + 1];  // the extra column spreads a column over the banks
  for (int64_t task : block_range(job.tile_count())) {
    const auto [rest, tile_along] = job.tiles_along.divide(task);
    const auto [plane, tile_across] = job.tiles_across.divide(rest);
    const auto origin = job.planes[plane];
    const int64_t first_along = tile_along * kTile, first_across = tile_across * kTile;
    const auto with_element = [&](int view, int along, int across, const auto& body) {
      const int64_t i = first_along + along, j = first_across + across;
      if (i >= job.along.size || j >= job.across.size) return;
      std::byte* const at = origin[view] + i * job.along.steps[view] + j * job.across.steps[view];
      with_word(job.bytes, [&]<class Word>() {
        if constexpr (std::is_integral_v<Word>)
          body(*reinterpret_cast<Word*>(at), tile[along][across]);
      });
    };
    for (int row = threadIdx.y; row < kTile; row += kTileRowsAtOnce) {
      with_element(kFrom, row, threadIdx.x, [](auto& element, uint64_t& kept) { kept = element; });
    }
    __syncthreads();
    for (int row = threadIdx.y; row < kTile; row += kTileRowsAtOnce) {
      with_element(kTo, threadIdx.x, row, [](auto& element, uint64_t& kept) { element = kept; });
    }
    __syncthreads();
  }
}

void transpose(Stream& stream, const Walk& walk, int axis, int bytes) {
  const Walk::Axis along = walk.axes[0], across = walk.axes[axis];
  const Transposition job{
      walk.without(axis).without(0), along, across, divide_up(along.size, kTile),
      divide_up(across.size, kTile), bytes};
  launch(stream, Grid::of_blocks(job.tile_count(), {kTile, kTileRowsAtOnce}), transpose_tiles, job);
}

void move(Stream& stream, const Walk& walk, DType dtype) {
  const auto size = static_cast<int>(size_of(dtype));
  const int axis = transposed_axis(walk, dtype);
  if (axis != 0 && std::min(walk.axes[0].size, walk.axes[axis].size) >= kTile / 2) {
    return transpose(stream, walk, axis, size);
  }
  const int bytes = widest_word(walk, 2, size);
  const Walk words = in_groups(walk, bytes / size);
  launch(stream, Grid::of_threads(words.numel), move_words, words, bytes);
}

template <class T>
__global__ void write_sequence(T start, T step, int64_t first, int64_t count, Elements out) {
  for (int64_t i : thread_range(count)) out.set(i, start + T(first + i) * step);
}

}  // namespace
}  // namespace cuda

void cuda::copy(Stream& stream, const View& from, const View& to) {
  Walk walk{&to, &from};
  if (walk.numel == 0) return;
  if (from.dtype == to.dtype) return move(stream, walk, to.dtype);
  const auto suits_packs = [&](int view, DType dtype) {
    return compute_type(dtype) == DType::kFloat32 && walk.steps()[view] == size_of(dtype) &&
           has_aligned_rows(walk, view, kPackBytes);
  };
  if (suits_packs(kTo, to.dtype) && suits_packs(kFrom, from.dtype)) {
    const Walk packs = in_groups(walk, kConverted);
    launch(stream, Grid::of_threads(packs.numel), convert_packs, packs, from.dtype, to.dtype);
    walk = after_groups(walk, kConverted);
  }
  with_compute_type(from.dtype, [&]<class T>() {
    launch(stream, Grid::of_threads(walk.numel), convert_each<T>, walk, from.dtype, to.dtype);
  });
}

void cuda::fill(Stream& stream, Scalar value, const View& out) {
  const Walk walk{&out};
  if (walk.numel == 0) return;
  const auto size = static_cast<int>(size_of(out.dtype));
  const int bytes = widest_word(walk, 1, size);
  const Walk words = in_groups(walk, bytes / size);
  launch(stream, Grid::of_threads(words.numel), fill_words, words, bytes,
         repeated_bits(value, out.dtype));
}

void cuda::arange(Stream& stream, Scalar start, Scalar step, int64_t first, const View& out) {
  const auto write = [&]<class T>(T from, T by) {
    launch(stream, Grid::of_threads(out.numel()), write_sequence<T>, from, by, first, out.numel(),
           out);
  };
  if (start.is_floating() || step.is_floating()) return write(start.as_double(), step.as_double());
  write(start.as_int(), step.as_int());
}

}  // namespace plait::kernels
