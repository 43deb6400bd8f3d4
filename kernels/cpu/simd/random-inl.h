// Random words, and the distributions that are drawn in bulk.

#if HWY_TARGET == HWY_SCALAR
inline void philox_blocks(uint64_t key, uint64_t offset, uint64_t first, int64_t count,
                          uint32_t* words) {
  for (int64_t i = 0; i < count; ++i) {
    std::ranges::copy(philox(key, offset, first + i), words + 4 * i);
  }
}
#else
/// Each 64-bit lane works on one block. A word lies in the lane's lower half; whatever gathers in
/// the upper half is ignored by the multiplication and dropped at the end.
inline void philox_blocks(uint64_t key, uint64_t offset, uint64_t first, int64_t count,
                          uint32_t* words) {
  const Tag<uint64_t> wide;
  const Tag<uint32_t> narrow;
  using Wide = hn::Vec<Tag<uint64_t>>;
  Wide keys[kPhiloxRounds][2];
  for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
    keys[round][0] = hn::Set(wide, key + round * kPhiloxKeySteps[0]);
    keys[round][1] = hn::Set(wide, (key >> 32) + round * kPhiloxKeySteps[1]);
  }
  const auto first_multiplier = hn::Set(narrow, kPhiloxMultipliers[0]);
  const auto second_multiplier = hn::Set(narrow, kPhiloxMultipliers[1]);
  const Wide lower_half = hn::Set(wide, UINT32_MAX);
  Wide blocks = hn::Iota(wide, 0) + hn::Set(wide, first);
  for (int64_t i = 0; i < count; i += kLanes<uint64_t>) {
    Wide a = blocks, b = hn::ShiftRight<32>(blocks);
    Wide c = hn::Set(wide, offset), d = hn::Set(wide, offset >> 32);
#pragma GCC unroll 10
    for (const auto& round_keys : keys) {
      const Wide from_a = hn::MulEven(hn::BitCast(narrow, a), first_multiplier);
      const Wide from_c = hn::MulEven(hn::BitCast(narrow, c), second_multiplier);
      a = hn::Xor3(hn::ShiftRight<32>(from_c), b, round_keys[0]);
      c = hn::Xor3(hn::ShiftRight<32>(from_a), d, round_keys[1]);
      b = from_c;
      d = from_a;
    }
    hn::StoreInterleaved2(hn::OrAnd(hn::ShiftLeft<32>(b), a, lower_half),
                          hn::OrAnd(hn::ShiftLeft<32>(d), c, lower_half), wide,
                          reinterpret_cast<uint64_t*>(words + 4 * i));
    blocks = blocks + hn::Set(wide, kLanes<uint64_t>);
  }
}
#endif

/// The upper 31 bits of each word.
HWY_INLINE hn::Vec<Tag<int32_t>> nonnegative(hn::Vec<Tag<uint32_t>> words) {
  return hn::BitCast(Tag<int32_t>(), hn::ShiftRight<1>(words));
}

// The next two read whole vectors of `words`, which their slack allows.

/// The vector form of `normal_value`.
inline void normal_row(const uint32_t* words, float mean, float deviation, float* out,
                       int64_t count) {
  const Tag<float> tag;
  each_pack<float>(0, count, [&](auto at) {
    hn::Vec<Tag<uint32_t>> first, second;
    hn::LoadInterleaved2(Tag<uint32_t>(), words + 2 * at.offset, first, second);
    const Floats size = fma(Floats(hn::ConvertTo(tag, nonnegative(first))), Floats(0x1p-31),
                            Floats(0x1p-32));  // in (0, 1]
    const Floats angle =
        Floats(hn::ConvertTo(tag, nonnegative(second))) * Floats(std::numbers::pi * 0x1p-31);
    const Floats radius = sqrt(abs(Floats(-2) * ordinary_log(size, Floats(0))));
    at.store(out, fma(radius * Floats(hn::Cos(tag, angle.raw)), Floats(deviation), Floats(mean)));
  });
}

inline void dropout_row(const uint32_t* words, int32_t threshold, float scale, const float* x,
                        float* out, int64_t count) {
  each_pack<float>(0, count, [&](auto at) {
    const auto dropped = nonnegative(hn::LoadU(Tag<uint32_t>(), words + at.offset)) <
                         hn::Set(Tag<int32_t>(), threshold);
    const Floats factor =
        hn::IfThenZeroElse(hn::RebindMask(Tag<float>(), dropped), Floats(scale).raw);
    at.store(out, at.load(x) * factor);
  });
}
