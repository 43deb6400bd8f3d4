#pragma once

#include <string_view>

namespace plait {

/// A copy of `name` that lives as long as the process, so that records and reports can point at it.
/// Each different name is kept once. Any thread may call it.
const char* intern(std::string_view name);

}  // namespace plait
