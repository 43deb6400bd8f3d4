#pragma once

#include <string>
#include <string_view>

namespace plait::checkpoint {

inline constexpr size_t kChecksumDigits = 16;

/// XXH3-64 with no seed, in hexadecimal. Files hold it, so unlike a Digest it may never change.
std::string checksum(std::string_view bytes);

}  // namespace plait::checkpoint
