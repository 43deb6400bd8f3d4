#pragma once

// How one block spreads from those who hold it to a team of ranks. Each who lacks it receives it
// once, and it enters each machine once. Run backwards, the same tree adds up the team's addends.

#include <vector>

namespace plait::boxing {

/// A rank's number within one move. Those of one machine are consecutive.
using Seat = int;

/// The members of a team on one machine, in order.
struct Crew {
  int machine;
  std::vector<Seat> seats;

  int size() const { return static_cast<int>(seats.size()); }
  Seat pick(int turn) const { return seats[turn % size()]; }
  /// Or -1.
  int index_of(Seat seat) const;
};

struct Team {
  std::vector<Crew> crews;
  int size = 0;

  /// In the order of the seats.
  void add(int machine, Seat seat);
  /// Null if it has nobody there.
  const Crew* crew_on(int machine) const;
  bool has(int machine, Seat seat) const;
};

struct Spread {
  const Team &holders, &team;
  /// Blocks with different turns go by different ranks, which shares out the work.
  int turn;
  /// The rank whose edges are wanted.
  Seat me;
  int my_machine;
};

struct Edge {
  /// Less than `kMostRounds`.
  int round;
  Seat from, to;
};
inline constexpr int kMostRounds = 100;

// Each of these appends the edges at `me`, in the order of their rounds.

/// For a large block: straight to one rank of each machine, and from there to its neighbours.
/// `by_hub` hands it to one member first, so that a holder of many blocks sends each only once.
void add_star_edges(const Spread& spread, bool by_hub, std::vector<Edge>& edges);

/// For a small block: along binomial trees, within machines and between their first members. Past
/// round 0, a rank sends to one peer in a round and receives from one, whatever the turn.
void add_binomial_edges(const Spread& spread, std::vector<Edge>& edges);

}  // namespace plait::boxing
