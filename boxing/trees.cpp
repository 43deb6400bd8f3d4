#include "boxing/trees.h"

#include <algorithm>
#include <cstdint>

namespace plait::boxing {
namespace {

/// A level has no more rounds than an int has bits.
constexpr int kNearRounds = 1, kCrossRounds = 33, kFarRounds = 65;

class Drawing {
 public:
  Drawing(const Spread& spread, std::vector<Edge>& edges)
      : holders_(spread.holders),
        team_(spread.team),
        turn_(spread.turn),
        me_(spread.me),
        mine_(team_.crew_on(spread.my_machine)),
        near_(holders_.crew_on(spread.my_machine)),
        edges_(edges) {}

  void draw_stars(bool by_hub) {
    Seat sender = first_holder().pick(turn_ / std::ssize(holders_.crews));
    const Crew* hub = by_hub ? &hub_crew() : nullptr;
    if (hub != nullptr) {
      if (lacks(*hub)) add(0, sender, hub->pick(turn_));
      sender = hub->pick(turn_);
    }
    Seat supplier = mine_ != nullptr ? mine_->pick(turn_) : -1;
    if (mine_ != nullptr && near_ != nullptr) {
      if (!by_hub) supplier = near_->pick(turn_);
      if (lacks(supplier)) add(0, near_->pick(turn_), supplier);
    }

    const auto cross_to = [&](const Crew& crew) {
      if (&crew != hub && lacks(crew)) add(1, sender, crew.pick(turn_));
    };
    if (me_ == sender) {
      std::ranges::for_each(team_.crews, cross_to);
    } else if (mine_ != nullptr) {
      cross_to(*mine_);
    }

    if (mine_ == nullptr) return;
    const auto pass_to = [&](Seat seat) {
      if (seat != supplier && lacks(seat)) add(near_ != nullptr ? 1 : 2, supplier, seat);
    };
    if (me_ == supplier) {
      std::ranges::for_each(mine_->seats, pass_to);
    } else if (mine_->index_of(me_) >= 0) {
      pass_to(me_);
    }
  }

  void draw_binomial_trees() {
    const Crew* root = team_.crew_on(first_holder().machine);
    if (root == nullptr) {
      root = &hub_crew();
      if (lacks(*root)) add(0, first_holder().pick(turn_), root->seats[0]);
    }
    if (mine_ == nullptr) return;
    const int index = mine_->index_of(me_);
    const auto neighbour = [&](int i) { return mine_->seats[i]; };
    const auto neighbour_lacks = [&](int i) { return lacks(mine_->seats[i]); };
    if (near_ != nullptr) {
      Seat first = near_->pick(turn_);
      if (mine_->index_of(first) < 0) {
        if (lacks(mine_->pick(turn_))) add(0, first, mine_->pick(turn_));
        first = mine_->pick(turn_);
      }
      draw_tree(kNearRounds, mine_->size(), mine_->index_of(first), index, neighbour,
                neighbour_lacks);
    }
    if (index == 0) {
      const Crew* crews = team_.crews.data();
      draw_tree(
          kCrossRounds, std::ssize(team_.crews), root - crews, mine_ - crews,
          [&](int i) { return crews[i].seats[0]; }, [&](int i) { return lacks(crews[i]); });
    }
    if (near_ == nullptr) {
      draw_tree(kFarRounds, mine_->size(), 0, index, neighbour, neighbour_lacks);
    }
  }

 private:
  /// In each round, the nodes that have the block send it twice as far as in the one before.
  template <class SeatOf, class Lacks>
  void draw_tree(int round, int count, int root, int node, SeatOf seat_of, Lacks node_lacks) {
    if (node < 0) return;
    const int distance = (node - root + count) % count;
    for (int step = 1; step < count; step *= 2, ++round) {
      const int child = (node + step) % count, parent = (node - step + count) % count;
      if (distance < step && distance + step < count && node_lacks(child)) {
        add(round, me_, seat_of(child));
      } else if (distance >= step && distance < 2 * step && node_lacks(node)) {
        add(round, seat_of(parent), me_);
      }
    }
  }

  const Crew& first_holder() const { return holders_.crews[turn_ % holders_.crews.size()]; }
  const Crew& hub_crew() const {
    return team_.crews[int64_t{turn_ % team_.size} * team_.crews.size() / team_.size];
  }
  bool lacks(const Crew& crew) const { return holders_.crew_on(crew.machine) == nullptr; }
  /// Of a seat on this machine.
  bool lacks(Seat seat) const { return near_ == nullptr || near_->index_of(seat) < 0; }

  void add(int round, Seat from, Seat to) {
    if (from == me_ || to == me_) edges_.push_back({round, from, to});
  }

  const Team &holders_, &team_;
  const int turn_;
  const Seat me_;
  /// The members, and the holders, on this rank's machine.
  const Crew *const mine_, *const near_;
  std::vector<Edge>& edges_;
};

}  // namespace

int Crew::index_of(Seat seat) const {
  const auto found = std::ranges::lower_bound(seats, seat);
  return found != seats.end() && *found == seat ? static_cast<int>(found - seats.begin()) : -1;
}

void Team::add(int machine, Seat seat) {
  if (crews.empty() || crews.back().machine != machine) crews.push_back({machine});
  crews.back().seats.push_back(seat);
  ++size;
}

const Crew* Team::crew_on(int machine) const {
  const auto found = std::ranges::lower_bound(crews, machine, {}, &Crew::machine);
  return found != crews.end() && found->machine == machine ? &*found : nullptr;
}

bool Team::has(int machine, Seat seat) const {
  const Crew* crew = crew_on(machine);
  return crew != nullptr && crew->index_of(seat) >= 0;
}

void add_star_edges(const Spread& spread, bool by_hub, std::vector<Edge>& edges) {
  Drawing(spread, edges).draw_stars(by_hub);
}

void add_binomial_edges(const Spread& spread, std::vector<Edge>& edges) {
  Drawing(spread, edges).draw_binomial_trees();
}

}  // namespace plait::boxing
