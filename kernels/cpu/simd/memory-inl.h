// Moving bytes.

inline void repeat(uint64_t pattern, std::byte* out, int64_t bytes) {
  const Tag<uint64_t> tag;
  constexpr int64_t kStep = kLanes<uint64_t> * sizeof(pattern);
  int64_t done = 0;
  if constexpr (HWY_TARGET != HWY_SCALAR) {
    for (; done + kStep <= bytes; done += kStep) {
      hn::StoreU(hn::Set(tag, pattern), tag, reinterpret_cast<uint64_t*>(out + done));
    }
  }
  for (; done + 8 <= bytes; done += 8) std::memcpy(out + done, &pattern, 8);
  if (done + 4 <= bytes) std::memcpy(out + std::exchange(done, done + 4), &pattern, 4);
  if (done < bytes) std::memcpy(out + done, &pattern, bytes - done);
}

#if HWY_TARGET != HWY_SCALAR
/// Four elements from every fourth row, side by side.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D tag, const uint32_t* from, int64_t step) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(tag, load_quads(half, from + hn::MaxLanes(half) * step, step),
                       load_quads(half, from, step));
  }
}

/// Transposes the first `columns` of as many rows as `tag` has lanes. Steps count elements.
template <class D>
[[gnu::flatten]] HWY_INLINE void transpose_band(D tag, const uint32_t* from, int64_t from_step,
                                                uint32_t* to, int64_t to_step, int64_t columns) {
  for (int64_t j = 0; j < columns; j += 4, from += 4, to += 4 * to_step) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < hn::MaxLanes(tag); i += 4) {
      __builtin_prefetch(from + (hn::MaxLanes(tag) + i + j / 4 % 4) * from_step, 0, 2);
    }
    const auto a = load_quads(tag, from, from_step);
    const auto b = load_quads(tag, from + from_step, from_step);
    const auto c = load_quads(tag, from + 2 * from_step, from_step);
    const auto d = load_quads(tag, from + 3 * from_step, from_step);
    const auto ac_low = hn::InterleaveLower(a, c), ac_high = hn::InterleaveUpper(tag, a, c);
    const auto bd_low = hn::InterleaveLower(b, d), bd_high = hn::InterleaveUpper(tag, b, d);
    hn::StoreU(hn::InterleaveLower(ac_low, bd_low), tag, to);
    hn::StoreU(hn::InterleaveUpper(tag, ac_low, bd_low), tag, to + to_step);
    hn::StoreU(hn::InterleaveLower(ac_high, bd_high), tag, to + 2 * to_step);
    hn::StoreU(hn::InterleaveUpper(tag, ac_high, bd_high), tag, to + 3 * to_step);
  }
}
#endif

inline void transpose(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                      int64_t rows, int64_t columns) {
  int64_t done_rows = 0;
  const int64_t done_columns = columns / 4 * 4;
#if HWY_TARGET != HWY_SCALAR
  const auto in_bands = [&](auto tag) {
    for (; done_rows + hn::MaxLanes(tag) <= rows; done_rows += hn::MaxLanes(tag)) {
      transpose_band(tag, reinterpret_cast<const uint32_t*>(from + done_rows * from_step),
                     from_step / 4, reinterpret_cast<uint32_t*>(to) + done_rows, to_step / 4,
                     done_columns);
    }
  };
  in_bands(Tag<uint32_t>());
  in_bands(hn::Full128<uint32_t>());
#endif
  for (int64_t j = done_rows == rows ? done_columns : 0; j < columns; ++j) {
    for (int64_t i = j < done_columns ? done_rows : 0; i < rows; ++i) {
      std::memcpy(to + j * to_step + i * 4, from + i * from_step + j * 4, 4);
    }
  }
}

/// Converts between float and a 16-bit float. The compiler vectorises the scalar conversion, since
/// it has no branches and the inner loop has a fixed length.
template <class To, class From>
[[gnu::flatten]] void cast_dense(const void* from, void* to, int64_t count) {
  constexpr int64_t kBlock = 32;
  const auto* source = static_cast<const std::byte*>(from);
  auto* target = static_cast<std::byte*>(to);
  const auto cast_block = [&](int64_t first, int64_t size) {
    From values[kBlock] = {};
    To results[kBlock];
    std::memcpy(values, source + first * sizeof(From), size * sizeof(From));
    for (int64_t i = 0; i < kBlock; ++i) results[i] = static_cast<To>(values[i]);
    std::memcpy(target + first * sizeof(To), results, size * sizeof(To));
  };
  int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) cast_block(done, kBlock);
  if (done < count) cast_block(done, count - done);
}
