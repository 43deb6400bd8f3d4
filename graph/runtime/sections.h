#pragma once

#include "plan/fragment.h"

namespace plait::graph {

/// A run of steps that is an optimizer's update, which an overflow skips, or that lies between two.
struct Section {
  static constexpr int kNoUpdate = -1;

  size_t first, end;
  int update;
};

inline std::vector<Section> sections_of(const plan::Fragment& fragment) {
  std::vector<Section> sections;
  for (size_t index = 0; index < fragment.steps.size(); ++index) {
    const plan::Step& step = fragment.steps[index];
    const bool updates = step.phase == plan::Phase::kUpdate;
    const int update = updates ? step.micro_batch : Section::kNoUpdate;
    if (sections.empty() || sections.back().update != update) {
      sections.push_back({index, index, update});
    }
    ++sections.back().end;
  }
  return sections;
}

}  // namespace plait::graph
