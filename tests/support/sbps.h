#pragma once

#include "core/meta.h"

namespace plait {

inline constexpr Sbp kRows = Sbp::split(0), kColumns = Sbp::split(1);
inline constexpr Sbp kWhole = Sbp::broadcast(), kParts = Sbp::partial_sum();

}  // namespace plait
