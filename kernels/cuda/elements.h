#pragma once

// Loads and stores. S is a type that elements are stored as, and T one that they are computed in.

#include "core/view.h"
#include "kernels/cuda/platform.h"
#include "kernels/numbers.h"

namespace plait::kernels::cuda {

template <class S>
using Computed = std::conditional_t<std::is_class_v<S>, float, S>;

/// Calls `body.operator()<S>()` for a floating `dtype`.
template <class Body>
void with_stored_floating_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body.template operator()<Float16>();
  if (dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
  with_floating_type(dtype, body);
}

/// A kernel that is compiled for each dtype takes all whole numbers as int64.
constexpr DType taken_type(DType dtype) { return is_floating(dtype) ? dtype : DType::kInt64; }

template <class Body>
void with_taken_type(DType dtype, const Body& body) {
  if (is_floating(dtype)) return with_stored_floating_type(dtype, body);
  body.template operator()<int64_t>();
}

/// One element of a dtype that is known only at run time.
template <class T>
__device__ T load(const std::byte* at, DType dtype) {
  T value{};
  with_stored_type(dtype, [&]<class S>() {
    // Foreign memory may hold any byte for true.
    using Raw = std::conditional_t<std::is_same_v<S, bool>, uint8_t, S>;
    value = cast<T>(static_cast<S>(*reinterpret_cast<const Raw*>(at)));
  });
  return value;
}

template <class T>
__device__ void store(std::byte* at, DType dtype, T value) {
  with_stored_type(dtype, [&]<class S>() { *reinterpret_cast<S*>(at) = cast<S>(value); });
}

/// Dense elements of a dtype that is known only at run time.
struct Elements {
  Elements(const View& view)  // NOLINT(google-explicit-constructor)
      : data(view.data), dtype(view.dtype), size(static_cast<int>(size_of(view.dtype))) {}

  template <class T>
  __device__ T get(int64_t i) const {
    return load<T>(data + i * size, dtype);
  }
  template <class T>
  __device__ void set(int64_t i, T value) const {
    store(data + i * size, dtype, value);
  }

  std::byte* data;
  DType dtype;
  int size;
};

/// The most that a thread moves with one instruction.
inline constexpr int kPackBytes = 16;
template <class S>
inline constexpr int kPackSize = kPackBytes / sizeof(S);

/// Neighbouring elements, in a thread's registers or in aligned memory.
template <class T, int N>
struct alignas(N * sizeof(T) < kPackBytes ? N * sizeof(T) : kPackBytes) Pack {
  __device__ static Pack of(T value) {
    Pack pack;
    PLAIT_UNROLL
    for (int i = 0; i < N; ++i) pack[i] = value;
    return pack;
  }
  template <class To>
  __device__ Pack<To, N> as() const {
    Pack<To, N> pack;
    PLAIT_UNROLL
    for (int i = 0; i < N; ++i) pack[i] = cast<To>(items[i]);
    return pack;
  }
  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }

  T items[N];
};

/// `function` of the packs' items, one by one.
template <class Function, class T, int N, class... Others>
__device__ Pack<T, N> each(const Function& function, Pack<T, N> pack, const Others&... others) {
  PLAIT_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = function(pack[i], others[i]...);
  return pack;
}

/// The computed values of one pack of S.
template <class S>
using Values = Pack<Computed<S>, kPackSize<S>>;

/// Copies an aligned pack as whole words. The compiler would otherwise move it item by item.
template <class P>
__device__ P read_aligned(const void* at) {
  static_assert(sizeof(P) % kPackBytes == 0);
  return std::bit_cast<P>(*static_cast<const Pack<uint4, sizeof(P) / kPackBytes>*>(at));
}

/// The compiler would split a plain store, to merge it with those of a partial pack.
template <class P>
__device__ void write_aligned(void* at, const P& pack) {
  constexpr int kWords = sizeof(P) / kPackBytes;
  const auto words = std::bit_cast<Pack<uint4, kWords>>(pack);
  PLAIT_UNROLL
  for (int i = 0; i < kWords; ++i) __stwb(static_cast<uint4*>(at) + i, words[i]);
}

template <class S>
__device__ bool is_whole_pack(const S* row, int64_t column, int64_t width) {
  return column >= 0 && column + kPackSize<S> <= width &&
         reinterpret_cast<uintptr_t>(row + column) % kPackBytes == 0;
}

/// The pack from `column` on, with `outside` for what is not in [0, width). It takes one
/// instruction where it is aligned and whole.
template <class S>
__device__ Values<S> load_pack(const S* row, int64_t column, int64_t width,
                               Computed<S> outside = 0) {
  using T = Computed<S>;
  if (is_whole_pack(row, column, width)) {
    return read_aligned<Pack<S, kPackSize<S>>>(row + column).template as<T>();
  }
  Values<S> values;
  PLAIT_UNROLL
  for (int i = 0; i < kPackSize<S>; ++i) {
    values[i] = static_cast<uint64_t>(column + i) < static_cast<uint64_t>(width)
                    ? cast<T>(row[column + i])
                    : outside;
  }
  return values;
}

template <class S>
__device__ void store_pack(S* row, int64_t column, int64_t width, const Values<S>& values) {
  const auto stored = values.template as<S>();
  if (is_whole_pack(row, column, width)) return write_aligned(row + column, stored);
  PLAIT_UNROLL
  for (int i = 0; i < kPackSize<S>; ++i) {
    if (static_cast<uint64_t>(column + i) < static_cast<uint64_t>(width))
      row[column + i] = stored[i];
  }
}

}  // namespace plait::kernels::cuda
