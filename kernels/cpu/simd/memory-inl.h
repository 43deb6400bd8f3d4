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

#if HWY_TARGET == HWY_SCALAR
inline constexpr int64_t kSquare = 1;

HWY_INLINE void transpose_square(const std::byte* from, int64_t /*from_step*/, std::byte* to,
                                 int64_t /*to_step*/) {
  std::memcpy(to, from, 4);
}
#else
inline constexpr int64_t kSquare = 4;

HWY_INLINE void transpose_square(const std::byte* from, int64_t from_step, std::byte* to,
                                 int64_t to_step) {
  const hn::Full128<uint32_t> tag;
  const auto* first = reinterpret_cast<const uint32_t*>(from);
  const auto a = hn::LoadU(tag, first);
  const auto b = hn::LoadU(tag, first + from_step / 4);
  const auto c = hn::LoadU(tag, first + from_step / 4 * 2);
  const auto d = hn::LoadU(tag, first + from_step / 4 * 3);
  const auto ac_low = hn::InterleaveLower(a, c), ac_high = hn::InterleaveUpper(tag, a, c);
  const auto bd_low = hn::InterleaveLower(b, d), bd_high = hn::InterleaveUpper(tag, b, d);
  auto* out = reinterpret_cast<uint32_t*>(to);
  hn::StoreU(hn::InterleaveLower(ac_low, bd_low), tag, out);
  hn::StoreU(hn::InterleaveUpper(tag, ac_low, bd_low), tag, out + to_step / 4);
  hn::StoreU(hn::InterleaveLower(ac_high, bd_high), tag, out + to_step / 4 * 2);
  hn::StoreU(hn::InterleaveUpper(tag, ac_high, bd_high), tag, out + to_step / 4 * 3);
}
#endif

inline void transpose(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                      int64_t rows, int64_t columns) {
  const int64_t square_rows = rows / kSquare * kSquare;
  const int64_t square_columns = columns / kSquare * kSquare;
  for (int64_t j = 0; j < square_columns; j += kSquare) {
    for (int64_t i = 0; i < square_rows; i += kSquare) {
      transpose_square(from + i * from_step + j * 4, from_step, to + j * to_step + i * 4, to_step);
    }
  }
  for (int64_t j = square_rows == rows ? square_columns : 0; j < columns; ++j) {
    for (int64_t i = j < square_columns ? square_rows : 0; i < rows; ++i) {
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
