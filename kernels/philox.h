#pragma once

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), for every device.

#include <array>
#include <cstdint>

namespace plait::kernels {

inline constexpr int kPhiloxRounds = 10;
inline constexpr uint32_t kPhiloxMultipliers[] = {0xd2511f53, 0xcd9e8d57};
inline constexpr uint32_t kPhiloxKeySteps[] = {0x9e3779b9, 0xbb67ae85};

/// The four random words at the 128-bit counter (`block`, `offset`), low half first.
constexpr std::array<uint32_t, 4> philox(uint64_t key, uint64_t offset, uint64_t block) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  // A GPU cannot read the arrays, only constants that are taken from them.
  constexpr uint64_t kFirst = kPhiloxMultipliers[0], kSecond = kPhiloxMultipliers[1];
  constexpr uint32_t kLowStep = kPhiloxKeySteps[0], kHighStep = kPhiloxKeySteps[1];
  std::array<uint32_t, 4> words{low(block), high(block), low(offset), high(offset)};
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = kFirst * words[0];
    const uint64_t second = kSecond * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + round * kLowStep), low(second),
             high(first) ^ words[3] ^ (high(key) + round * kHighStep), low(first)};
  }
  return words;
}

}  // namespace plait::kernels
