#pragma once

// How one block spreads from those who hold it to a group of ranks. Each who lacks it receives it
// once, and it enters each machine once. Run backwards, the same tree adds up the group's addends.

#include <vector>

namespace plait::boxing {

/// A rank's number within one move. Those of one machine are consecutive.
using GroupRank = int;

/// The members of a group on one machine, in order.
struct NodeGroup {
  int machine;
  std::vector<GroupRank> ranks;

  int size() const { return static_cast<int>(ranks.size()); }
  GroupRank pick(int turn) const { return ranks[turn % size()]; }
  /// Or -1.
  int index_of(GroupRank group_rank) const;
};

struct Group {
  std::vector<NodeGroup> nodes;
  int size = 0;

  /// In the order of the group ranks.
  void add(int machine, GroupRank group_rank);
  /// Null if it has nobody there.
  const NodeGroup* on_machine(int machine) const;
  bool has(int machine, GroupRank group_rank) const;
};

struct BroadcastTree {
  const Group &holders, &group;
  /// Blocks with different turns go by different ranks, which shares out the work.
  int turn;
  /// The rank whose edges are wanted.
  GroupRank me;
  int my_machine;
};

struct Edge {
  /// Less than `kMostRounds`.
  int round;
  GroupRank from, to;
};
inline constexpr int kMostRounds = 100;

// Each of these appends the edges at `me`, in the order of their rounds.

/// For a large block: straight to one rank of each machine, and from there to its neighbours.
/// `by_hub` hands it to one member first, so that a holder of many blocks sends each only once.
void add_star_edges(const BroadcastTree& tree, bool by_hub, std::vector<Edge>& edges);

/// For a small block: along binomial trees, within machines and between their first members. Past
/// round 0, a rank sends to one peer in a round and receives from one, whatever the turn.
void add_binomial_edges(const BroadcastTree& tree, std::vector<Edge>& edges);

}  // namespace plait::boxing
