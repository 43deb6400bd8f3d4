#pragma once

#include "plan/plan.h"

namespace plait::graph {

/// Throws an Error unless a plan that was read from a file is safe to run. Each kernel's operands
/// must be those that its op's rule gives, which is also where its windows come from.
void check_and_complete(plan::Plan& plan);

}  // namespace plait::graph
