#pragma once

// How random words become values, for every device. An element that takes n words has the words
// from n times its index on.

#include "kernels/math.h"
#include "kernels/philox.h"
#include "kernels/random.h"

namespace plait::kernels {

/// Goes into Philox's key, so each distribution has a sequence of its own. These numbers, and how
/// many words an element takes, define the values that a seed gives.
enum class Distribution : uint64_t { kUniform = 1, kNormal = 2, kIntegers = 3, kDropout = 4 };

constexpr uint64_t philox_key(Draw draw, Distribution distribution) {
  return mix(static_cast<uint64_t>(distribution), draw.seed);
}

constexpr uint64_t word_pair(const uint32_t* words) { return words[0] | uint64_t{words[1]} << 32; }

/// In [0, 1), from 53 bits of two words.
constexpr double fraction_of(const uint32_t* words) {
  return static_cast<int64_t>(word_pair(words) >> 11) * 0x1p-53;
}

template <class T>
inline constexpr int kUniformWords = std::is_same_v<T, float> ? 1 : 2;

/// Rounding may bring it to `high`.
template <class T>
constexpr T uniform_value(const uint32_t* words, double low, double high) {
  const double fraction = std::is_same_v<T, float> ? (words[0] >> 8) * 0x1p-24 : fraction_of(words);
  return static_cast<T>(low + fraction * (high - low));
}

template <class T>
inline constexpr int kNormalWords = 2 * kUniformWords<T>;

/// Box and Muller's transform. Using only its cosine keeps the elements independent of each other.
template <class T>
PLAIT_HOST_DEVICE T normal_value(const uint32_t* words, T mean, T deviation) {
  if constexpr (std::is_same_v<T, float>) {
    const T size = fma(T(words[0] >> 1), T(0x1p-31), T(0x1p-32));  // in (0, 1]
    const T angle = T(words[1] >> 1) * T(std::numbers::pi * 0x1p-31);
    return fma(sqrt(abs(-2 * log(size))) * std::cos(angle), deviation, mean);
  } else {
    const T radius = sqrt(-2 * log(1 - fraction_of(words)));
    return mean + deviation * radius * std::cos(std::numbers::pi * fraction_of(words + 2));
  }
}

inline constexpr int kIntegerWords = 4;

/// A fraction of 128 bits times the range has no bias to speak of, and needs no retries.
constexpr int64_t integer_value(const uint32_t* words, int64_t low, int64_t high) {
  const __uint128_t range = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  const __uint128_t scaled = range * word_pair(words) + (range * word_pair(words + 2) >> 64);
  return static_cast<int64_t>(low + static_cast<uint64_t>(scaled >> 64));
}

/// Dropout with probability `p`, from one word for each element.
template <class T>
struct Dropping {
  constexpr explicit Dropping(double p)
      : threshold(p < 1 ? static_cast<int32_t>(p * 0x1p31) : INT32_MAX),
        scale(static_cast<T>(p < 1 ? 1 / (1 - p) : 0)) {}

  /// What an element is multiplied by.
  constexpr T factor(uint32_t word) const {
    return static_cast<int32_t>(word >> 1) < threshold ? 0 : scale;
  }

  int32_t threshold;
  T scale;
};

}  // namespace plait::kernels
