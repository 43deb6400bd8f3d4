#include "graph/packing/skyline.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <tuple>

namespace plait::graph {
namespace {

constexpr int64_t kWall = std::numeric_limits<int64_t>::max();

/// A level stretch of the outline.
struct Ledge {
  int64_t first, end, height;
};

/// How many of a complete binary tree's nodes are under its root's left child.
size_t left_count(size_t nodes) {
  const size_t half = std::bit_floor(nodes) / 2;
  return half == 0 ? 0 : std::min(2 * half - 1, nodes - half);
}

}  // namespace

Skyline::Skyline(std::span<const Lifetime> buffers, int64_t steps)
    : buffers_(buffers), steps_(steps), nodes_(buffers.size()) {
  std::vector<int32_t> members(buffers.size());
  std::iota(members.begin(), members.end(), 0);
  build(0, members);
}

void Skyline::build(size_t node, std::span<int32_t> members) {
  if (members.empty()) return;
  const auto first_of = [&](int32_t i) { return static_cast<int32_t>(buffers_[i].first); };
  const auto end_of = [&](int32_t i) { return static_cast<int32_t>(buffers_[i].end); };
  const auto firsts = std::ranges::minmax(members, {}, first_of);
  const auto ends = std::ranges::minmax(members, {}, end_of);
  Node& here = nodes_[node];
  here.min_first = first_of(firsts.min);
  here.max_first = first_of(firsts.max);
  here.min_end = end_of(ends.min);
  here.max_end = end_of(ends.max);

  // The order is total, so the tree is the same with every standard library.
  const bool by_first = here.max_first - here.min_first >= here.max_end - here.min_end;
  const size_t middle = left_count(members.size());
  std::ranges::nth_element(members, members.begin() + middle, {}, [&](int32_t i) {
    return std::tuple(by_first ? first_of(i) : end_of(i), i);
  });
  here.buffer = members[middle];
  here.first = first_of(here.buffer);
  here.end = end_of(here.buffer);
  build(2 * node + 1, members.first(middle));
  build(2 * node + 2, members.subspan(middle + 1));
}

void Skyline::refresh(size_t node) {
  Node& here = nodes_[node];
  here.max_urgency = here.urgency;
  here.most_urgent = static_cast<int32_t>(node);
  for (size_t child = 2 * node + 1; child < std::min(2 * node + 3, nodes_.size()); ++child) {
    if (nodes_[child].max_urgency > here.max_urgency) {
      here.max_urgency = nodes_[child].max_urgency;
      here.most_urgent = nodes_[child].most_urgent;
    }
  }
}

void Skyline::remove(size_t node) {
  nodes_[node].urgency = 0;
  for (size_t above = node; nodes_[above].most_urgent == static_cast<int32_t>(node);
       above = (above - 1) / 2) {
    refresh(above);
    if (above == 0) break;
  }
}

void Skyline::find(size_t node, int64_t first, int64_t end, Choice& choice) const {
  if (node >= nodes_.size()) return;
  const Node& here = nodes_[node];
  if (here.max_urgency <= choice.urgency || here.max_first < first || here.min_end > end) return;
  const auto fits = [&](const Node& each) { return first <= each.first && each.end <= end; };
  if (fits(nodes_[here.most_urgent])) {
    choice = {here.most_urgent, here.max_urgency};
    return;
  }
  if (here.urgency > choice.urgency && fits(here)) {
    choice = {static_cast<int32_t>(node), here.urgency};
  }
  find(2 * node + 1, first, end, choice);
  find(2 * node + 2, first, end, choice);
}

int64_t Skyline::pack(std::span<const double> urgency, std::span<int64_t> offsets) {
  for (size_t node = nodes_.size(); node-- > 0;) {
    nodes_[node].urgency = urgency[nodes_[node].buffer];
    refresh(node);
  }
  // The outline is `left`, then `here`, then `right` backwards. Valleys do not affect each other,
  // so the leftmost is as good as the lowest, and `left` only ever descends.
  std::vector<Ledge> left{{0, 0, kWall}}, right{{steps_, steps_, kWall}};
  Ledge here{0, steps_, 0};
  const auto take = [](std::vector<Ledge>& side) {
    const Ledge ledge = side.back();
    side.pop_back();
    return ledge;
  };
  int64_t peak = 0;
  for (size_t unplaced = nodes_.size(); unplaced > 0;) {
    if (left.back().height < here.height) {
      right.push_back(here);
      here = take(left);
    } else if (left.back().height == here.height) {
      here.first = take(left).first;
    } else if (right.back().height == here.height) {
      here.end = take(right).end;
    } else if (right.back().height < here.height) {
      left.push_back(here);
      here = take(right);
    } else {
      Choice choice;
      find(0, here.first, here.end, choice);
      if (choice.node < 0) {
        here.height = std::min(left.back().height, right.back().height);
        continue;
      }
      remove(choice.node);
      --unplaced;
      const int32_t buffer = nodes_[choice.node].buffer;
      const auto [first, end, size] = buffers_[buffer];
      offsets[buffer] = here.height;
      const Ledge roof{first, end, here.height + size};
      peak = std::max(peak, roof.height);
      if (end < here.end) right.push_back({end, here.end, here.height});
      if (here.first < first) {
        right.push_back(roof);
        here.end = first;
      } else {
        here = roof;
      }
    }
  }
  return peak;
}

}  // namespace plait::graph
