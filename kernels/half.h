#pragma once

// The 16-bit floats, as storage only. Conversions round to the nearest, and ties to even. A GPU has
// instructions for them.

#include <bit>
#include <cstdint>

#include "kernels/host_device.h"

namespace plait::kernels {

/// `condition ? a : b` with no branch, so that a loop of conversions can be vectorised.
constexpr uint32_t pick_bits(bool condition, uint32_t a, uint32_t b) {
  return b ^ ((a ^ b) & -uint32_t{condition});
}

class Float16 {
 public:
  Float16() = default;
  PLAIT_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits_) : "f"(value));
#else
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7fffffff;
    // The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) & 0x7ff;
    const uint32_t normal = (size - kExponentGap + 0xfff + ((size >> 13) & 1)) >> 13;
    uint32_t result = pick_bits(size < std::bit_cast<uint32_t>(0x1p-14F), subnormal, normal);
    result = pick_bits(size >= std::bit_cast<uint32_t>(65536.0F), 0x7c00, result);
    result = pick_bits(size > 0x7f800000, 0x7e00, result);
    bits_ = static_cast<uint16_t>(result | ((bits >> 16) & 0x8000));
#endif
  }

  PLAIT_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits_));
    return value;
#else
    const uint32_t size = bits_ & 0x7fff;
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(bits_ & 0x3ff) * 0x1p-24F);
    const uint32_t normal =
        ((size << 13) + kExponentGap) | pick_bits(size >= 0x7c00, 0x7f800000, 0);
    const uint32_t result = pick_bits(size < 0x400, subnormal, normal);
    return std::bit_cast<float>(result | ((bits_ & 0x8000U) << 16));
#endif
  }

 private:
  static constexpr uint32_t kExponentGap = (127 - 15) << 23;
  uint16_t bits_;
};

class BFloat16 {
 public:
  BFloat16() = default;
  PLAIT_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits_) : "f"(value));
#else
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    bits_ = pick_bits(is_nan, 0x7fc0, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
#endif
  }

  constexpr explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

}  // namespace plait::kernels
