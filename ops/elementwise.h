#pragma once

#include <cstdint>
#include <span>

namespace plait::ops {

enum class InPlace : uint8_t { kNo, kYes };

/// What the Python package needs to know of an elementwise op, to derive its public forms.
struct Elementwise {
  const char* name;
  int inputs;
  /// Null if nothing is derived: the op is private, or its function is written by hand.
  const char* doc = nullptr;
  InPlace in_place = InPlace::kYes;

  /// Makes the op a function of `plait` and a method of `Tensor`, with this docstring.
  Elementwise publish(const char* docstring, InPlace has_in_place = InPlace::kYes) const {
    return {name, inputs, docstring, has_in_place};
  }
};

std::span<const Elementwise> elementwise_ops();

}  // namespace plait::ops
