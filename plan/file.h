#pragma once

// A plan as bytes: a header with the version and a checksum, then a message of file.proto.

#include <string_view>

#include "plan/plan.h"

namespace plait::plan {

inline constexpr uint32_t kFormatVersion = 1;

std::string to_bytes(const Plan& plan);

/// A ValueError, with the reason, unless the bytes are a whole plan whose indices and memory are
/// valid. That is enough to report on it. To run it, its steps must be checked against their ops,
/// which also gives them their windows.
Plan from_bytes(std::string_view bytes);

/// The same plan with every tensor on `device`.
std::string retargeted(std::string_view bytes, DeviceType device);

/// The header that `message` needs before it. A fuzzer uses this to get past the checksum.
std::string header_for(std::string_view message);

}  // namespace plait::plan
