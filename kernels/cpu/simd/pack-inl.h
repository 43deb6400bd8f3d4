// A vector of floating values with operators, so that a formula reads as it does for scalars.
// Like every file in this folder, it is included by loops.cpp once for each instruction set.

template <class T>
using Tag = hn::ScalableTag<T>;

template <class T>
inline constexpr int64_t kLanes = hn::MaxLanes(Tag<T>());

template <class T>
struct Pack {
  using Raw = hn::Vec<Tag<T>>;
  Pack() = default;
  Pack(Raw vector) : raw(vector) {}
  explicit Pack(double value) : raw(hn::Set(Tag<T>(), static_cast<T>(value))) {}

  Raw raw;
};

template <class T>
struct Condition {
  hn::Mask<Tag<T>> raw;
};

using Floats = Pack<float>;

// clang-format off
template <class T> HWY_INLINE Pack<T> operator-(Pack<T> x) { return hn::Neg(x.raw); }
template <class T> HWY_INLINE Pack<T> operator+(Pack<T> a, Pack<T> b) { return a.raw + b.raw; }
template <class T> HWY_INLINE Pack<T> operator-(Pack<T> a, Pack<T> b) { return a.raw - b.raw; }
template <class T> HWY_INLINE Pack<T> operator*(Pack<T> a, Pack<T> b) { return a.raw * b.raw; }
template <class T> HWY_INLINE Pack<T> operator/(Pack<T> a, Pack<T> b) { return a.raw / b.raw; }
template <class T> HWY_INLINE Condition<T> operator==(Pack<T> a, Pack<T> b) { return {a.raw == b.raw}; }
template <class T> HWY_INLINE Condition<T> operator<(Pack<T> a, Pack<T> b) { return {a.raw < b.raw}; }
template <class T> HWY_INLINE Condition<T> operator>(Pack<T> a, Pack<T> b) { return {a.raw > b.raw}; }
template <class T> HWY_INLINE Condition<T> operator<=(Pack<T> a, Pack<T> b) { return {a.raw <= b.raw}; }
template <class T> HWY_INLINE Pack<T> abs(Pack<T> x) { return hn::Abs(x.raw); }
template <class T> HWY_INLINE Pack<T> sqrt(Pack<T> x) { return hn::Sqrt(x.raw); }
// clang-format on

template <class T>
HWY_INLINE Pack<T> select(Condition<T> condition, Pack<T> a, Pack<T> b) {
  return hn::IfThenElse(condition.raw, a.raw, b.raw);
}

/// a * b + c
template <class T>
HWY_INLINE Pack<T> fma(Pack<T> a, Pack<T> b, Pack<T> c) {
  return hn::MulAdd(a.raw, b.raw, c.raw);
}

template <class T>
HWY_INLINE Pack<T> maximum(Pack<T> a, Pack<T> b) {
  const Pack<T> unequal = hn::IfThenElse(hn::Or(hn::IsNaN(a.raw), a.raw > b.raw), a.raw, b.raw);
  return select(a == b, Pack<T>(hn::And(a.raw, b.raw)), unequal);
}

template <class T>
HWY_INLINE Pack<T> minimum(Pack<T> a, Pack<T> b) {
  const Pack<T> unequal = hn::IfThenElse(hn::Or(hn::IsNaN(a.raw), a.raw < b.raw), a.raw, b.raw);
  return select(a == b, Pack<T>(hn::Or(a.raw, b.raw)), unequal);
}

template <class T>
HWY_INLINE T sum_of_lanes(Pack<T> x) {
  return hn::GetLane(hn::SumOfLanes(Tag<T>(), x.raw));
}

/// A full vector's place in a row.
template <class T>
struct Whole {
  HWY_INLINE Pack<T> load(const T* row) const { return hn::LoadU(Tag<T>(), row + offset); }
  HWY_INLINE void store(T* row, Pack<T> x) const { hn::StoreU(x.raw, Tag<T>(), row + offset); }
  HWY_INLINE Pack<T> padded(Pack<T> x, Pack<T> /*padding*/) const { return x; }

  int64_t offset;
};

/// The last few elements of a row. They go through the same arithmetic as the others, so a result
/// does not depend on where its element lies. Lanes past the end load as zero.
template <class T>
struct Part {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  HWY_INLINE Pack<T> load(const T* row) const {
    return hn::MaskedLoad(mask(), Tag<T>(), row + offset);
  }
  HWY_INLINE void store(T* row, Pack<T> x) const {
    hn::BlendedStore(x.raw, mask(), Tag<T>(), row + offset);
  }
#else
  // Here Highway's masked accesses would touch the memory past the end.
  HWY_INLINE Pack<T> load(const T* row) const {
    T lanes[kLanes<T>] = {};
    for (int64_t i = 0; i < kLanes<T> && i < count; ++i) lanes[i] = row[offset + i];
    return hn::LoadU(Tag<T>(), lanes);
  }
  HWY_INLINE void store(T* row, Pack<T> x) const {
    T lanes[kLanes<T>];
    hn::StoreU(x.raw, Tag<T>(), lanes);
    for (int64_t i = 0; i < kLanes<T> && i < count; ++i) row[offset + i] = lanes[i];
  }
#endif
  HWY_INLINE Pack<T> padded(Pack<T> x, Pack<T> padding) const {
    return hn::IfThenElse(mask(), x.raw, padding.raw);
  }
  HWY_INLINE hn::Mask<Tag<T>> mask() const { return hn::FirstN(Tag<T>(), count); }

  int64_t offset, count;
};

/// Calls `body(at)` for the places that cover [first, last) of a row.
template <class T, class Body>
[[gnu::flatten]] HWY_INLINE void each_pack(int64_t first, int64_t last, const Body& body) {
  for (; first + kLanes<T> <= last; first += kLanes<T>) body(Whole<T>{first});
  if constexpr (kLanes<T> != 1) {
    if (first < last) body(Part<T>{first, last - first});
  }
}

/// Joins `term(at)` over [first, last), lane by lane.
template <class T, class Term, class Join>
[[gnu::flatten]] HWY_INLINE Pack<T> fold(int64_t first, int64_t last, Pack<T> identity,
                                         const Term& term, const Join& join) {
  // Two chains, so that a step need not wait for the one before it.
  Pack<T> even = identity, odd = identity;
  for (; first + 2 * kLanes<T> <= last; first += 2 * kLanes<T>) {
    even = join(even, term(Whole<T>{first}));
    odd = join(odd, term(Whole<T>{first + kLanes<T>}));
  }
  each_pack<T>(first, last, [&](auto at) { even = join(even, at.padded(term(at), identity)); });
  return join(even, odd);
}

/// The sum of `term(at)` over a row. Short runs are added in T, and their sums in double.
template <class T, class Term>
[[gnu::flatten]] HWY_INLINE double sum_over(int64_t count, const Term& term) {
  constexpr int64_t kRun = 32 * kLanes<T>;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    total += sum_of_lanes(fold(first, std::min(first + kRun, count), Pack<T>(0), term,
                               [](Pack<T> a, Pack<T> b) { return a + b; }));
  }
  return total;
}
