#include "core/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace plait {

Digest digest_of(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

Digest digest_of(std::string_view characters) {
  return digest_of(std::as_bytes(std::span(characters)));
}

}  // namespace plait
