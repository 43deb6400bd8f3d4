#include "boxing/trees.h"

#include <algorithm>
#include <cstdint>

namespace plait::boxing {
namespace {

/// A level has no more rounds than an int has bits.
constexpr int kNearRounds = 1, kCrossRounds = 33, kFarRounds = 65;

class TreeBuilder {
 public:
  TreeBuilder(const BroadcastTree& tree, std::vector<Edge>& edges)
      : holders_(tree.holders),
        group_(tree.group),
        turn_(tree.turn),
        me_(tree.me),
        mine_(group_.on_machine(tree.my_machine)),
        near_(holders_.on_machine(tree.my_machine)),
        edges_(edges) {}

  void add_stars(bool by_hub) {
    GroupRank sender = first_holder().pick(turn_ / std::ssize(holders_.nodes));
    const NodeGroup* hub = by_hub ? &hub_group() : nullptr;
    if (hub != nullptr) {
      if (lacks(*hub)) add(0, sender, hub->pick(turn_));
      sender = hub->pick(turn_);
    }
    GroupRank supplier = mine_ != nullptr ? mine_->pick(turn_) : -1;
    if (mine_ != nullptr && near_ != nullptr) {
      if (!by_hub) supplier = near_->pick(turn_);
      if (lacks(supplier)) add(0, near_->pick(turn_), supplier);
    }

    const auto cross_to = [&](const NodeGroup& node_group) {
      if (&node_group != hub && lacks(node_group)) add(1, sender, node_group.pick(turn_));
    };
    if (me_ == sender) {
      std::ranges::for_each(group_.nodes, cross_to);
    } else if (mine_ != nullptr) {
      cross_to(*mine_);
    }

    if (mine_ == nullptr) return;
    const auto pass_to = [&](GroupRank group_rank) {
      if (group_rank != supplier && lacks(group_rank))
        add(near_ != nullptr ? 1 : 2, supplier, group_rank);
    };
    if (me_ == supplier) {
      std::ranges::for_each(mine_->ranks, pass_to);
    } else if (mine_->index_of(me_) >= 0) {
      pass_to(me_);
    }
  }

  void add_binomial_trees() {
    const NodeGroup* root = group_.on_machine(first_holder().machine);
    if (root == nullptr) {
      root = &hub_group();
      if (lacks(*root)) add(0, first_holder().pick(turn_), root->ranks[0]);
    }
    if (mine_ == nullptr) return;
    const int index = mine_->index_of(me_);
    const auto neighbour = [&](int i) { return mine_->ranks[i]; };
    const auto neighbour_lacks = [&](int i) { return lacks(mine_->ranks[i]); };
    if (near_ != nullptr) {
      GroupRank first = near_->pick(turn_);
      if (mine_->index_of(first) < 0) {
        if (lacks(mine_->pick(turn_))) add(0, first, mine_->pick(turn_));
        first = mine_->pick(turn_);
      }
      add_tree(kNearRounds, mine_->size(), mine_->index_of(first), index, neighbour,
               neighbour_lacks);
    }
    if (index == 0) {
      const NodeGroup* nodes = group_.nodes.data();
      add_tree(
          kCrossRounds, std::ssize(group_.nodes), root - nodes, mine_ - nodes,
          [&](int i) { return nodes[i].ranks[0]; }, [&](int i) { return lacks(nodes[i]); });
    }
    if (near_ == nullptr) {
      add_tree(kFarRounds, mine_->size(), 0, index, neighbour, neighbour_lacks);
    }
  }

 private:
  /// In each round, the nodes that have the block send it twice as far as in the one before.
  template <class RankOf, class Lacks>
  void add_tree(int round, int count, int root, int node, RankOf rank_of, Lacks node_lacks) {
    if (node < 0) return;
    const int distance = (node - root + count) % count;
    for (int step = 1; step < count; step *= 2, ++round) {
      const int child = (node + step) % count, parent = (node - step + count) % count;
      if (distance < step && distance + step < count && node_lacks(child)) {
        add(round, me_, rank_of(child));
      } else if (distance >= step && distance < 2 * step && node_lacks(node)) {
        add(round, rank_of(parent), me_);
      }
    }
  }

  const NodeGroup& first_holder() const { return holders_.nodes[turn_ % holders_.nodes.size()]; }
  const NodeGroup& hub_group() const {
    return group_.nodes[int64_t{turn_ % group_.size} * group_.nodes.size() / group_.size];
  }
  bool lacks(const NodeGroup& node_group) const {
    return holders_.on_machine(node_group.machine) == nullptr;
  }
  /// For a rank on this machine.
  bool lacks(GroupRank group_rank) const {
    return near_ == nullptr || near_->index_of(group_rank) < 0;
  }

  void add(int round, GroupRank from, GroupRank to) {
    if (from == me_ || to == me_) edges_.push_back({round, from, to});
  }

  const Group &holders_, &group_;
  const int turn_;
  const GroupRank me_;
  /// The members, and the holders, on this rank's machine.
  const NodeGroup *const mine_, *const near_;
  std::vector<Edge>& edges_;
};

}  // namespace

int NodeGroup::index_of(GroupRank group_rank) const {
  const auto found = std::ranges::lower_bound(ranks, group_rank);
  return found != ranks.end() && *found == group_rank ? static_cast<int>(found - ranks.begin())
                                                      : -1;
}

void Group::add(int machine, GroupRank group_rank) {
  if (nodes.empty() || nodes.back().machine != machine) nodes.push_back({machine});
  nodes.back().ranks.push_back(group_rank);
  ++size;
}

const NodeGroup* Group::on_machine(int machine) const {
  const auto found = std::ranges::lower_bound(nodes, machine, {}, &NodeGroup::machine);
  return found != nodes.end() && found->machine == machine ? &*found : nullptr;
}

bool Group::has(int machine, GroupRank group_rank) const {
  const NodeGroup* node_group = on_machine(machine);
  return node_group != nullptr && node_group->index_of(group_rank) >= 0;
}

void add_star_edges(const BroadcastTree& tree, bool by_hub, std::vector<Edge>& edges) {
  TreeBuilder(tree, edges).add_stars(by_hub);
}

void add_binomial_edges(const BroadcastTree& tree, std::vector<Edge>& edges) {
  TreeBuilder(tree, edges).add_binomial_trees();
}

}  // namespace plait::boxing
