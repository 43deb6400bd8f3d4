#include "checkpoint/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/error.h"

namespace plait::checkpoint {

std::string checksum(std::string_view bytes) {
  return text("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

}  // namespace plait::checkpoint
