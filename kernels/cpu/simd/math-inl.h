// Transcendental functions of float vectors, within 2 ulp. Highway's own leave out infinities and
// NaN. The polynomials are minimax fits of the expressions that their comments give.

/// The coefficients start with that of the highest power.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum(highest);
  ((sum = fma(sum, x, Floats(rest))), ...);
  return sum;
}

/// Adding this to a float rounds it to a whole number n, and leaves n + 127 in the lowest bits.
inline constexpr float kExponentRounder = 0x1.8p23F + 127;

/// 2^n, from n + kExponentRounder.
HWY_INLINE Floats power_of_two(Floats biased) {
  return hn::BitCast(Tag<float>(), hn::ShiftLeft<23>(hn::BitCast(Tag<uint32_t>(), biased.raw)));
}

/// exp(x) / 2^n, for the n nearest to x / ln 2.
HWY_INLINE Floats exp_fraction(Floats x, Floats n) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr double kShortLn2 = 355.0 / 512;
  const Floats r = fma(n, Floats(kShortLn2 - std::numbers::ln2), fma(n, Floats(-kShortLn2), x));
  // exp(r) for |r| <= ln 2 / 2
  return polynomial(r, 0.0013814558F, 0.00836873613F, 0.041668389F, 0.166665211F, 0.49999994F, 1.0F,
                    1.0F);
}

/// exp(x) for x below 88. A result that would be subnormal, and so slow to use, is zero.
HWY_INLINE Floats bounded_exp(Floats x) {
  const Floats rounder(kExponentRounder);
  const Floats biased = fma(x, Floats(std::numbers::log2e), rounder);
  const Floats result = exp_fraction(x, biased - rounder) * power_of_two(biased);
  return hn::IfThenZeroElse((x < Floats(-87)).raw, result.raw);
}

HWY_INLINE Floats exp(Floats x) {
  const Floats rounder(kExponentRounder), lowest(-105), highest(89);
  x = select(x < lowest, lowest, select(x > highest, highest, x));
  const Floats n = fma(x, Floats(std::numbers::log2e), rounder) - rounder;
  // 2^n alone could overflow or underflow where the result does not.
  const Floats half = fma(n, Floats(0.5), rounder);
  return exp_fraction(x, n) * power_of_two(half) * power_of_two(n - (half - rounder) + rounder);
}

HWY_INLINE Floats tanh(Floats x) {
  const Floats size = abs(x), square = x * x, one(1);
  // (tanh(x) / x - 1) / x^2 for |x| < 0.625
  const Floats curve = polynomial(square, -0.00571703678F, 0.0206505787F, -0.0537434965F,
                                  0.133314908F, -0.333332837F);
  const Floats decay = bounded_exp(Floats(-2) * size);
  const Floats result = select(size < Floats(0.625), fma(size * square, curve, size),
                               one - (decay + decay) / (one + decay));
  return hn::CopySign(result.raw, x.raw);
}

HWY_INLINE Floats erf(Floats x) {
  const Floats size = select(abs(x) > Floats(4), Floats(4), abs(x));
  // erf(x) / x - 1 for |x| < 1
  const Floats near = polynomial(size * size, 7.8891193e-05F, -0.000802084105F, 0.00518953521F,
                                 -0.0268544443F, 0.112836003F, -0.37612626F, 0.128379166F);
  // log(erfc(x)) / x for 1 <= x <= 4, past which erf(x) rounds to 1
  const Floats far = polynomial(size, -1.41338387e-05F, 0.000352332165F, -0.00376466033F,
                                0.0240255091F, -0.106549107F, -0.634958327F, -1.12869716F);
  const Floats result =
      select(size < Floats(1), fma(size, near, size), Floats(1) - bounded_exp(size * far));
  return hn::CopySign(result.raw, x.raw);
}

/// Within 1e-7 of the true value, rather than within ulps, as 1 + erf(x) would be.
HWY_INLINE Floats normal_cdf(Floats x) {
  const Floats size = abs(x);
  // log(erfc(x / sqrt 2)) / x for x <= 6
  const Floats slope =
      polynomial(size, 1.3116167e-07F, -3.17234208e-06F, 3.04415171e-05F, -0.00012714586F,
                 -0.000117080846F, 0.00493472908F, -0.0364158899F, -0.318290263F, -0.797886133F);
  const Floats tail = select(size > Floats(6), Floats(0), Floats(0.5) * bounded_exp(size * slope));
  return select(x < Floats(0), tail, Floats(1) - tail);
}

/// log(x) + exponent * ln 2, for a positive, finite x that is not subnormal.
HWY_INLINE Floats ordinary_log(Floats x, Floats exponent) {
  const Tag<int32_t> integers;
  // x = 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt 2.
  const auto bits = hn::BitCast(integers, x.raw);
  const auto n =
      hn::ShiftRight<23>(bits - hn::BitCast(integers, Floats(std::numbers::sqrt2 / 2).raw));
  const Floats f = Floats(hn::BitCast(Tag<float>(), bits - hn::ShiftLeft<23>(n))) - Floats(1);
  // (log(1 + f) - f) / f^2
  const Floats curve =
      polynomial(f, -0.0782330483F, 0.130048081F, -0.132088125F, 0.141634732F, -0.166111484F,
                 0.200030148F, -0.250015229F, 0.333333075F, -0.499999881F);
  exponent = exponent + Floats(hn::ConvertTo(Tag<float>(), n));
  return fma(exponent, Floats(std::numbers::ln2), fma(f * f, curve, f));
}

HWY_INLINE Floats log(Floats x) {
  const Floats zero(0), infinity(kInfinity<float>);
  const auto is_subnormal = x < Floats(0x1p-126);
  const Floats ordinary = ordinary_log(select(is_subnormal, x * Floats(0x1p23), x),
                                       select(is_subnormal, Floats(-23), zero));
  return select(x > zero, select(x == infinity, x, ordinary),
                select(x == zero, -infinity, Floats(NAN)));
}

/// float64 is for checking results rather than for speed, so it takes the C library's exp.
inline Pack<double> bounded_exp(Pack<double> x) {
  double lanes[kLanes<double>];
  Whole<double>{0}.store(lanes, x);
  for (double& lane : lanes) lane = std::exp(lane);
  return Whole<double>{0}.load(lanes);
}
