#pragma once

// Reading the environment.

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "core/error.h"

namespace plait {

inline constexpr int kMaxWorldSize = 1 << 20;

// What `plait launch` tells its ranks, besides the usual.
inline constexpr const char* kNodeSizesVariable = "PLAIT_NODE_SIZES";
inline constexpr const char* kAttemptVariable = "PLAIT_ATTEMPT";

/// An empty variable counts as unset.
inline std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

/// The error calls it by `name`.
template <class Number>
Number parse_number(std::string_view name, std::string_view words, Number lowest, Number highest) {
  Number parsed{};
  const char* last = words.data() + words.size();
  const auto [end, error] = std::from_chars(words.data(), last, parsed);
  if (error != std::errc() || end != last || !(parsed >= lowest && parsed <= highest)) {
    fail<ValueError>("{} is \"{}\", but must be {} from {} to {}", name, words,
                     std::is_integral_v<Number> ? "an integer" : "a number", lowest, highest);
  }
  return parsed;
}

template <class Number>
Number number_in(const char* name, Number fallback, Number lowest, Number highest) {
  const std::optional<std::string> value = variable(name);
  return value ? parse_number(name, *value, lowest, highest) : fallback;
}

}  // namespace plait
