#include "kernels/cpu/convert.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/simd.h"

namespace plait::kernels {
namespace {

template <class To, class From>
void cast_each(Spaced<const void> from, Spaced<void> to, int64_t count) {
  const auto* source = static_cast<const std::byte*>(from.data);
  auto* target = static_cast<std::byte*>(to.data);
  for (int64_t i = 0; i < count; ++i) {
    // Foreign memory may hold any byte for true.
    std::conditional_t<std::is_same_v<From, bool>, uint8_t, From> stored;
    std::memcpy(&stored, source + i * from.step, sizeof(From));
    const To value = cast<To>(static_cast<From>(stored));
    std::memcpy(target + i * to.step, &value, sizeof(To));
  }
}

void move(Spaced<const void> from, Spaced<void> to, int64_t count) {
  const int64_t size = size_of(to.dtype);
  if (to.step == size && from.step == size) {
    std::memmove(to.data, from.data, count * size);
  } else if (to.step == size && from.step == 0) {
    uint64_t pattern = 0;
    with_word_type(to.dtype, [&]<class Word>() {
      Word word;
      std::memcpy(&word, from.data, sizeof(Word));
      pattern = word * (UINT64_MAX / static_cast<Word>(-1));
    });
    simd().repeat(pattern, static_cast<std::byte*>(to.data), count * size);
  } else {
    with_word_type(to.dtype, [&]<class Word>() { cast_each<Word, Word>(from, to, count); });
  }
}

bool is_compute_type(DType dtype) { return dtype == compute_type(dtype); }
bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

}  // namespace

void convert(Spaced<const void> from, Spaced<void> to, int64_t count) {
  if (count == 0) return;
  if (from.dtype == to.dtype) return move(from, to, count);
  if (from.step == 0 && count > 1) {
    uint64_t value = 0;
    convert(from, {&value, to.dtype}, 1);
    return move({&value, to.dtype, 0}, to, count);
  }
  if (from.step == size_of(from.dtype) && to.step == size_of(to.dtype) && count >= 16) {
    if (is_half(from.dtype) && to.dtype == DType::kFloat32) {
      return simd().widen[from.dtype == DType::kBFloat16](from.data, to.data, count);
    }
    if (from.dtype == DType::kFloat32 && is_half(to.dtype)) {
      return simd().narrow[to.dtype == DType::kBFloat16](from.data, to.data, count);
    }
  }
  if (is_compute_type(to.dtype)) {
    return with_compute_type(to.dtype, [&]<class To>() {
      with_stored_type(from.dtype, [&]<class From>() { cast_each<To, From>(from, to, count); });
    });
  }
  if (is_compute_type(from.dtype)) {
    return with_compute_type(from.dtype, [&]<class From>() {
      with_stored_type(to.dtype, [&]<class To>() { cast_each<To, From>(from, to, count); });
    });
  }
  // The source's compute type holds it exactly, so there is still only one rounding.
  const DType middle = compute_type(from.dtype);
  int64_t buffer[kChunk];
  for (int64_t first = 0; first < count; first += kChunk) {
    const int64_t size = std::min(kChunk, count - first);
    convert({static_cast<const std::byte*>(from.data) + first * from.step, from.dtype, from.step},
            {buffer, middle}, size);
    convert({buffer, middle},
            {static_cast<std::byte*>(to.data) + first * to.step, to.dtype, to.step}, size);
  }
}

}  // namespace plait::kernels
