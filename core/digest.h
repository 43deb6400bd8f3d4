#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace plait {

/// A hash that is equal in every process. It guards against mistakes, not against an adversary.
using Digest = uint64_t;

constexpr Digest mix(Digest digest, uint64_t word) {
  uint64_t x = (digest ^ (digest >> 29)) * 0xbf58476d1ce4e5b9ULL + word + 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 32)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

template <class... Words>
constexpr Digest mix(Digest digest, uint64_t first, uint64_t second, Words... rest) {
  return mix(mix(digest, first), second, rest...);
}

Digest digest_of(std::span<const std::byte> bytes);
Digest digest_of(std::string_view characters);

/// How a global tensor was made.
struct TensorId {
  Digest structure = 0;  ///< Ops and metas, which every rank knows.
  Digest value = 0;      ///< Scalars, data and seeds, which only the tensor's holders must share.

  bool operator==(const TensorId&) const = default;
};

constexpr TensorId mix(TensorId a, TensorId b) {
  return {mix(a.structure, b.structure), mix(a.value, b.value)};
}

}  // namespace plait
