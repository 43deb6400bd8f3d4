#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace plait {

/// Ordered by kind (bool, integer, floating) and then by width, which `promote` relies on.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64
};

inline constexpr std::array kAllDTypes{
    DType::kBool,  DType::kUInt8,   DType::kInt8,     DType::kInt16,   DType::kInt32,
    DType::kInt64, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

enum class NumberKind : uint8_t { kBool, kInteger, kFloating };

constexpr int64_t size_of(DType dtype) {
  constexpr int8_t kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"bool",  "uint8",   "int8",     "int16",   "int32",
                                         "int64", "float16", "bfloat16", "float32", "float64"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_floating(DType dtype) { return dtype >= DType::kFloat16; }

constexpr bool is_16_bit_float(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr NumberKind kind_of(DType dtype) {
  if (dtype == DType::kBool) return NumberKind::kBool;
  return is_floating(dtype) ? NumberKind::kFloating : NumberKind::kInteger;
}

/// The narrowest type that holds both, as PyTorch defines it.
constexpr DType promote(DType a, DType b) {
  if (a > b) return promote(b, a);
  if (a == DType::kUInt8 && b == DType::kInt8) return DType::kInt16;
  if (a == DType::kFloat16 && b == DType::kBFloat16) return DType::kFloat32;
  return b;
}

/// The type of the statistics that kernels keep for values of a floating `dtype`.
constexpr DType statistics_type(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// A Python number. It keeps an integer exact, which a double would not.
class Scalar {
 public:
  constexpr Scalar() : Scalar(int64_t{0}) {}
  constexpr Scalar(bool value) : kind_(NumberKind::kBool), integer_(value) {}
  constexpr Scalar(int value) : Scalar(int64_t{value}) {}
  constexpr Scalar(int64_t value) : kind_(NumberKind::kInteger), integer_(value) {}
  constexpr Scalar(double value) : kind_(NumberKind::kFloating), floating_(value) {}

  /// A number that a compiled graph reads from `slot` on each run. This is its value for now.
  constexpr Scalar in_slot(int32_t slot) const {
    Scalar varying = *this;
    varying.slot_ = slot;
    return varying;
  }
  /// Negative for a constant.
  constexpr int32_t slot() const { return slot_; }

  constexpr NumberKind kind() const { return kind_; }
  constexpr bool is_floating() const { return kind_ == NumberKind::kFloating; }
  constexpr double as_double() const {
    return is_floating() ? floating_ : static_cast<double>(integer_);
  }
  /// Truncates; a value that no int64 holds gives the lowest one.
  constexpr int64_t as_int() const {
    if (!is_floating()) return integer_;
    return floating_ > -0x1p63 && floating_ < 0x1p63 ? static_cast<int64_t>(floating_) : INT64_MIN;
  }
  constexpr bool as_bool() const { return is_floating() ? floating_ != 0 : integer_ != 0; }

 private:
  NumberKind kind_;
  int32_t slot_ = -1;
  union {
    int64_t integer_;
    double floating_;
  };
};

/// How two values become one, along an axis or between ranks. For bool, a sum or a maximum is OR,
/// and a product or a minimum is AND.
enum class Reduction : uint8_t { kSum, kProduct, kMax, kMin, kLogSumExp };

}  // namespace plait
