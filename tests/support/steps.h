#pragma once

// Between a fragment's table of steps, and a list that a test can write or spoil.

#include "plan/steps.h"

namespace plait::plan {

inline Steps table_of(const std::vector<Step>& steps) {
  std::vector<const Step*> pointers;
  pointers.reserve(steps.size());
  for (const Step& step : steps) pointers.push_back(&step);
  return Steps(pointers);
}

inline std::vector<Step> list_of(const Steps& table) {
  const auto operands = [](const Accesses& accesses, const std::vector<FormPtr>& forms) {
    std::vector<Operand> all;
    for (const Access each : accesses) all.push_back({each.buffer, each.offset, forms[all.size()]});
    return all;
  };
  std::vector<Step> steps;
  for (const StepView step : table) {
    steps.push_back({step.call,
                     step.micro_batch,
                     operands(step.reads, step.call.reads),
                     operands(step.writes, step.call.writes),
                     {step.scalars.begin(), step.scalars.end()}});
  }
  return steps;
}

}  // namespace plait::plan
