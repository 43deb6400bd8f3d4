#pragma once

// What a plan moves and does, worked out from the plan alone.

#include "plan/plan.h"

namespace plait::graph {

/// The sum of one rank's transfers of one kind at one line, as a trace of one run lists them.
struct Traffic {
  std::string line;
  const char* kind;
  int64_t calls = 0, nbytes = 0, received = 0, from_other_machines = 0;
};

/// For each of `ranks`, which have the steps of this plan.
std::vector<std::vector<Traffic>> traffic_of(const plan::Plan& plan, std::span<const int> ranks);

/// A line for each step of the first micro-batch and of the update, with its layouts.
std::vector<std::string> list_steps(const plan::Plan& plan);

}  // namespace plait::graph
