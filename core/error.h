#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace plait {

/// Bad input. Nothing was sent, so the job can carry on. Python sees a RuntimeError.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
/// These three reach Python as the built-in exceptions of the same names.
struct IndexError : Error {
  using Error::Error;
};
struct TypeError : Error {
  using Error::Error;
};
struct ValueError : Error {
  using Error::Error;
};
/// Ranks hold different ideas of one tensor or one call.
struct ConsistencyError : Error {
  using Error::Error;
};
/// Another rank failed, ended or was lost. The job is finished.
struct PeerError : Error {
  using Error::Error;
};
/// A call made inside another op would have had to box.
struct RecursiveBoxingError : Error {
  using Error::Error;
};

namespace detail {
template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (requires { value.str(); }) {
    return value.str();
  } else if constexpr (requires { name_of(value); }) {
    return name_of(value);
  } else {
    return value;
  }
}
template <class T>
using Printable = decltype(printable(std::declval<const T&>()));

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);
}  // namespace detail

/// fmt::format that also takes values with a `str()` member or a `name_of` overload.
template <class... Args>
std::string text(fmt::format_string<detail::Printable<Args>...> pattern, const Args&... args) {
  return fmt::format(pattern, detail::printable(args)...);
}

template <class E = Error, class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(
    fmt::format_string<detail::Printable<Args>...> pattern, const Args&... args) {
  throw E(fmt::format(pattern, detail::printable(args)...));
}

}  // namespace plait

/// An invariant of plait itself; it holds for every input, good or bad.
#define PLAIT_ASSERT(condition) \
  ((condition) ? void() : ::plait::detail::assertion_failed(#condition, __FILE__, __LINE__))
