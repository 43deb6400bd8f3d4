// A matrix product with no set-up cost: a tile of the result stays in registers over all of k.

inline constexpr int kTileRows = 4;
/// As many as leave registers for one row of b and one element of a.
inline constexpr int kTileVectors = HWY_TARGET == HWY_AVX3 ? 4 : 3;

/// The tile at `row`, whose first vector of columns is at `at`.
template <class T, int kRows, int kVectors, class Place>
[[gnu::flatten]] HWY_INLINE void multiply_tile(const DirectProduct<T>& p, int64_t row, Place at) {
  Pack<T> sums[kRows][kVectors];
  // The loops over the tile must unroll, or `sums` would live in memory.
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int64_t offset = (row + i / kVectors) * p.start_row + i % kVectors * kLanes<T>;
    sums[i / kVectors][i % kVectors] = p.start == nullptr ? Pack<T>(0) : at.load(p.start + offset);
  }
  const T* a = p.a + row * p.a_row;
  const T* b = p.b;
  for (int64_t step = 0; step < p.k; ++step, a += p.a_column, b += p.b_row) {
    Pack<T> right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = at.load(b + j * kLanes<T>);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const Pack<T> left = hn::Set(Tag<T>(), a[i * p.a_row]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(left, right[j], sums[i][j]);
    }
  }
  T* const c = p.c + row * p.c_row;
  const int64_t c_row = p.c_row;
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kVectors; ++i) {
    at.store(c + i / kVectors * c_row + i % kVectors * kLanes<T>, sums[i / kVectors][i % kVectors]);
  }
}

template <class T, int kVectors, class Place>
HWY_NOINLINE void multiply_columns(const DirectProduct<T>& p, Place at) {
  int64_t row = 0;
  for (; row + kTileRows <= p.m; row += kTileRows)
    multiply_tile<T, kTileRows, kVectors>(p, row, at);
  for (; row < p.m; ++row) multiply_tile<T, 1, kVectors>(p, row, at);
}

template <class T>
void multiply(const DirectProduct<T>& p) {
  int64_t column = 0;
  for (; column + kTileVectors * kLanes<T> <= p.n; column += kTileVectors * kLanes<T>) {
    multiply_columns<T, kTileVectors>(p, Whole<T>{column});
  }
  if (column + 2 * kLanes<T> <= p.n) {
    multiply_columns<T, 2>(p, Whole<T>{column});
    column += 2 * kLanes<T>;
  }
  for (; column < p.n; column += kLanes<T>) {
    multiply_columns<T, 1>(p, Part<T>{column, std::min(kLanes<T>, p.n - column)});
  }
}
