#pragma once

// How functions-inl.h describes an elementwise function to the devices that compile it.

#include <type_traits>

#include "kernels/math.h"

namespace plait::kernels {

inline constexpr int kMaxMapInputs = 3;

/// The run-time constants of one call. A function that needs them takes them last.
template <class T>
struct Parameters {
  T first, second;
};

/// The types that a function is compiled for.
struct Domain {
  bool floating = false;  ///< float and double
  bool integer = false;   ///< int64, which also stands in for bool unless `logical` is set
  bool logical = false;   ///< bool
  bool vector = false;    ///< vectors of float, where the device has them
  bool divides = false;   ///< An integer zero as the second input is an error.
};

template <Domain domain>
struct Over {};

inline constexpr Over<Domain{.floating = true}> kFloats;
inline constexpr Over<Domain{.floating = true, .vector = true}> kFloatVectors;
inline constexpr Over<Domain{.floating = true, .integer = true}> kNumbers;
inline constexpr Over<Domain{.floating = true, .integer = true, .vector = true}> kNumberVectors;
inline constexpr Over<Domain{.floating = true, .integer = true, .divides = true}> kDivisions;
inline constexpr Over<Domain{.integer = true}> kIntegers;
inline constexpr Over<Domain{.integer = true, .logical = true}> kBits;

template <class Function, class T, class... Inputs>
inline constexpr bool kAccepts = std::is_invocable_v<Function, Inputs...> ||
                                 std::is_invocable_v<Function, Inputs..., Parameters<T>>;

template <class Function, class T>
inline constexpr int kInputCount = kAccepts<Function, T, T>      ? 1
                                   : kAccepts<Function, T, T, T> ? 2
                                                                 : 3;

}  // namespace plait::kernels
