#include "boxing/relay.h"

#include <map>
#include <unordered_map>

#include "boxing/trees.h"

namespace plait::boxing {
namespace {

/// Sums run in the rounds before this one, and their results spread from it on.
constexpr int kSpreading = 2 + kMostRounds;
constexpr Location kInMirror{Location::Memory::kMirror};

/// A block of a tensor, with the ranks whose region it is.
struct Cell {
  Region block;
  Group group;
  /// The group of a partial source, as sets of addends that are replicas of each other.
  std::vector<Group> sums;
};

struct Party {
  int rank, machine;
  const Dims *sends_at = nullptr, *receives_at = nullptr;
  int source = -1, sum = -1, target = -1;
};

/// Numbers the different coordinates along the mesh axes that `counts` chooses, in mesh order.
class Numbering {
 public:
  Numbering(const Layout& layout, bool (Sbp::*counts)() const, const std::vector<Dims>& all)
      : layout_(layout), counts_(counts) {
    for (const Dims& at : all) keys_.push_back(key_of(at));
    std::ranges::sort(keys_);
    keys_.erase(std::unique(keys_.begin(), keys_.end()), keys_.end());
  }

  size_t size() const { return keys_.size(); }
  int of(const Dims& at) const {
    return static_cast<int>(std::ranges::lower_bound(keys_, key_of(at)) - keys_.begin());
  }

 private:
  int64_t key_of(const Dims& at) const {
    int64_t key = 0;
    for (int axis = 0; axis < at.size(); ++axis) {
      if ((layout_[axis].*counts_)()) key = key * layout_.placement().mesh()[axis] + at[axis];
    }
    return key;
  }

  const Layout& layout_;
  bool (Sbp::*counts_)() const;
  std::vector<int64_t> keys_;
};

Dims largest_of(const std::vector<Cell>& cells) {
  Dims size = cells[0].block.size;
  for (const Cell& cell : cells) {
    for (int axis = 0; axis < size.size(); ++axis) {
      size[axis] = std::max(size[axis], cell.block.size[axis]);
    }
  }
  return size;
}

/// Extends `block` by `next` if the two make a block together.
bool extend(Region& block, const Region& next) {
  for (int axis = 0; axis < block.size.size(); ++axis) {
    if (block.offset.with(axis, block.offset[axis] + block.size[axis]) == next.offset &&
        block.size.with(axis, next.size[axis]) == next.size) {
      block.size[axis] += next.size[axis];
      return true;
    }
  }
  return false;
}

int64_t aligned(int64_t bytes) { return (bytes + 63) / 64 * 64; }

/// What a source cell and a target cell have in common is cut into pieces. A piece of a partial
/// source is first added up at one rank, its owner, so replicas are equal to the bit. Every rank
/// goes through its pieces in one order, which makes the two ends of a link agree.
class Relay {
 public:
  Relay(const Scope& scope, int rank, const Machines& machines) : scope_(scope) {
    number_parties(rank, machines);
    form_cells();
    largest_ = intersect(Region::whole(largest_of(sources_)), Region::whole(largest_of(targets_)));
    is_small_ = is_small(scope.source, scope.target, std::ssize(parties_));
    const int addends = sources_[0].sums[0].size;
    adds_ = addends > 1;
    is_shared_reduce_ = !is_small_ && scope.receivers.size() == 1 && addends > kFewAddends &&
                        addends == std::ssize(scope.senders);
  }

  std::optional<Schedule> schedule(Round first) {
    if (largest_.numel() == 0) return std::nullopt;
    choose_pieces();
    if (adds_ && !reserve_scratch()) return std::nullopt;
    const Party& me = parties_[me_];
    const int first_number = first.number;
    rounds_[first_number] = std::move(first);
    prepare_memory(rounds_[first_number]);
    for (int target = 0; target < std::ssize(targets_); ++target) {
      if (target == me.target) {
        for (int source = 0; source < std::ssize(sources_); ++source) add_pieces(source, target);
      } else if (me.source >= 0) {
        add_pieces(me.source, target);
      }
    }
    for (auto& [number, round] : rounds_) {
      round.number = number;
      schedule_.rounds.push_back(std::move(round));
    }
    return std::move(schedule_);
  }

 private:
  void number_parties(int rank, const Machines& machines) {
    std::unordered_map<int, size_t> known;
    const auto party = [&](const Meta& meta, const Dims& at) -> Party& {
      const int its_rank = meta.placement().rank_at(at);
      const auto [entry, is_new] = known.try_emplace(its_rank, parties_.size());
      if (is_new) parties_.push_back({its_rank, machines ? machines(its_rank) : 0});
      return parties_[entry->second];
    };
    for (const Dims& at : scope_.senders) party(scope_.source, at).sends_at = &at;
    for (const Dims& at : scope_.receivers) party(scope_.target, at).receives_at = &at;
    std::ranges::stable_sort(parties_, {}, &Party::machine);
    me_ =
        static_cast<GroupRank>(std::ranges::find(parties_, rank, &Party::rank) - parties_.begin());
  }

  void form_cells() {
    const Numbering sources(scope_.source.layout(), &Sbp::is_split, scope_.senders);
    const Numbering sums(scope_.source.layout(), &Sbp::is_broadcast, scope_.senders);
    const Numbering targets(scope_.target.layout(), &Sbp::is_split, scope_.receivers);
    sources_.resize(sources.size(), {.sums = std::vector<Group>(sums.size())});
    targets_.resize(targets.size());
    for (GroupRank group_rank = 0; group_rank < std::ssize(parties_); ++group_rank) {
      Party& party = parties_[group_rank];
      const auto enter = [&](Cell& cell, const Meta& meta, const Dims& at) {
        if (cell.group.size == 0) cell.block = region_at(meta, at);
        cell.group.add(party.machine, group_rank);
      };
      if (const Dims* at = party.sends_at) {
        party.source = sources.of(*at);
        party.sum = sums.of(*at);
        enter(sources_[party.source], scope_.source, *at);
        sources_[party.source].sums[party.sum].add(party.machine, group_rank);
      }
      if (const Dims* at = party.receives_at) {
        party.target = targets.of(*at);
        enter(targets_[party.target], scope_.target, *at);
      }
    }
  }

  /// A target cell gets about one piece for each rank that can carry one.
  void choose_pieces() {
    const Group& replicas = targets_[0].group;
    int64_t carriers = replicas.size;
    if (is_small_ && replicas.nodes.size() > 1) carriers = std::ssize(replicas.nodes);
    if (is_small_ && !adds_) carriers = 1;
    if (is_shared_reduce_) carriers = sources_[0].group.size;
    const double part =
        static_cast<double>(largest_.numel()) / static_cast<double>(largest_of(targets_).product());
    pieces_ = std::max(static_cast<int>(static_cast<double>(carriers) * part), 1);
    axis_ = axis_to_cut(largest_.size, pieces_);
  }

  /// Returns false if even slots of one element would not fit.
  bool reserve_scratch() {
    const int64_t element = size_of(scope_.source.dtype());
    if (is_small_) {
      schedule_.scratch_bytes = aligned(largest_of(sources_).product() * element);
      return true;
    }
    // Those who want the sum can add it up where it will lie.
    if (targets_.size() == 1 && targets_[0].group.size == std::ssize(parties_)) return true;
    int64_t slots = 0;
    for (const Cell& cell : sources_) {
      for (const Group& sum : cell.sums) {
        for (const NodeGroup& node : sum.nodes) {
          if (node.size() == 1) continue;
          slots = std::max(slots, (std::ssize(targets_) * pieces_ + node.size() - 1) / node.size());
        }
      }
    }
    if (is_shared_reduce_) {
      const int64_t sites = std::ssize(sites_for(sources_[0], targets_[0]));
      slots = std::max(slots, (pieces_ + sites - 1) / sites);
    }
    const Dims whole = largest_.piece(axis_, pieces_, 0).size;
    Dims slice = whole, cuts = Dims::filled(whole.size(), 1);
    for (int axis = 0; slots * aligned(slice.product() * element) > kScratchBytes;) {
      while (axis < slice.size() && slice[axis] == 1) ++axis;
      if (axis == slice.size()) return false;
      cuts[axis] = std::min(2 * cuts[axis], whole[axis]);
      slice[axis] = (whole[axis] + cuts[axis] - 1) / cuts[axis];
    }
    if (cuts.product() > 1) schedule_.cuts = cuts;
    schedule_.slot_bytes = aligned(slice.product() * element);
    schedule_.scratch_bytes = slots * schedule_.slot_bytes;
    return true;
  }

  void prepare_memory(Round& first) {
    const Party& me = parties_[me_];
    if (adds_ && is_small_ && me.source >= 0) {
      first.copies.push_back({sources_[me.source].block, kInSource, kInMirror});
    }
    if (me.target < 0) return;
    const Region& wanted = targets_[me.target].block;
    int64_t covered = 0;
    for (const Cell& cell : sources_) covered += intersect(cell.block, wanted).numel();
    if (covered < wanted.numel()) schedule_.zeros = wanted;
    if (!adds_ && me.source >= 0) {
      first.copies.push_back({intersect(sources_[me.source].block, wanted), kInSource, kInTarget});
    }
  }

  void add_pieces(int source, int target) {
    const Cell &from = sources_[source], &to = targets_[target];
    const Region common = intersect(from.block, to.block);
    if (common.numel() == 0) return;
    const bool is_wanted = target == parties_[me_].target;
    const std::vector<const NodeGroup*> sites =
        adds_ ? sites_for(from, to) : std::vector<const NodeGroup*>();
    for (int index = 0; index < pieces_; ++index) {
      const Region piece = common.piece(axis_, pieces_, index);
      if (piece.numel() == 0) break;
      const int turn = (source + target) * pieces_ + index;
      if (!adds_) {
        spread(piece, from.group, to.group, turn, is_wanted ? kInTarget : kInSource);
        continue;
      }
      const int64_t cycle = std::max<int64_t>(pieces_, std::ssize(sites));
      const NodeGroup& site = *sites[turn % cycle * std::ssize(sites) / cycle];
      const GroupRank owner = site.pick(is_small_ && to.group.nodes.size() > 1 ? 0 : turn);
      owner_.nodes[0].machine = site.machine;
      owner_.nodes[0].ranks[0] = owner;
      const Location total = add_up(piece, addends_for(source, owner, turn), turn, is_wanted);
      if (is_wanted || owner == me_) {
        spread(piece, owner_, to.group, turn, is_wanted ? kInTarget : total);
      }
    }
  }

  /// Where a sum is best made: on the machines that both want it and have an addend.
  std::vector<const NodeGroup*> sites_for(const Cell& from, const Cell& to) const {
    std::vector<const NodeGroup*> sites;
    if (is_shared_reduce_) {
      // One machine would take in a whole tensor from each of the others.
      const NodeGroup* near = from.group.on_machine(to.group.nodes[0].machine);
      if (near != nullptr && std::ssize(from.group.nodes) <= kFewAddends) return {near};
      for (const NodeGroup& node : from.group.nodes) sites.push_back(&node);
      return sites;
    }
    const Group& fewer = from.group.nodes.size() < to.group.nodes.size() ? from.group : to.group;
    for (const NodeGroup& node : fewer.nodes) {
      const NodeGroup* site = to.group.on_machine(node.machine);
      if (site != nullptr && from.group.on_machine(node.machine) != nullptr) sites.push_back(site);
    }
    if (!sites.empty()) return sites;
    for (const NodeGroup& node : to.group.nodes) sites.push_back(&node);
    return sites;
  }

  /// The replica of the addends that is nearest to the owner.
  const Group& addends_for(int source, GroupRank owner, int turn) const {
    const Cell& cell = sources_[source];
    if (parties_[owner].source == source) return cell.sums[parties_[owner].sum];
    const NodeGroup* near = cell.group.on_machine(parties_[owner].machine);
    return cell.sums[near != nullptr ? parties_[near->pick(turn)].sum : turn % cell.sums.size()];
  }

  void find_edges(const Group& holders, const Group& group, int turn) {
    edges_.clear();
    const BroadcastTree tree{holders, group, turn, me_, parties_[me_].machine};
    if (is_small_) return add_binomial_edges(tree, edges_);
    add_star_edges(tree, !adds_ && pieces_ > 1, edges_);
  }

  void spread(const Region& piece, const Group& holders, const Group& group, int turn,
              Location at) {
    find_edges(holders, group, turn);
    for (const auto& [round, from, to] : edges_) {
      const int peer = parties_[from == me_ ? to : from].rank;
      list(kSpreading + round, from == me_, {peer, piece, at});
    }
  }

  /// Returns where this rank holds what it has added up.
  Location add_up(const Region& piece, const Group& addends, int turn, bool is_wanted) {
    find_edges(owner_, addends, turn);
    std::ranges::stable_sort(edges_, std::greater(), &Edge::round);
    const bool has_addend = addends.has(parties_[me_].machine, me_);
    std::optional<Location> so_far, total;
    if (has_addend) so_far = is_small_ ? kInMirror : kInSource;
    int last_round = -1;
    for (const auto& [round, parent, child] : edges_) {
      const int number = kSpreading - 1 - round;
      if (child == me_) {
        list(number, true, {parties_[parent].rank, piece, so_far.value_or(kInSource)});
        continue;
      }
      if (!total) {
        total = is_small_ && has_addend ? kInMirror
                : is_wanted             ? kInTarget
                                        : Location{Location::Memory::kSlot, slots_++};
      }
      list(number, false, {parties_[child].rank, piece, *total, so_far, round == last_round});
      so_far = total;
      last_round = round;
    }
    if (is_small_ && has_addend && owner_.nodes[0].ranks[0] == me_) {
      rounds_[kSpreading].copies.push_back({piece, kInMirror, kInTarget});
    }
    return so_far.value_or(kInSource);
  }

  /// Small pieces that lie side by side travel as one message.
  void list(int round, bool is_send, const Hop& hop) {
    std::vector<Hop>& hops = is_send ? rounds_[round].sends : rounds_[round].receives;
    if (is_small_) {
      const auto [last, is_first] = last_hops_.try_emplace({round, is_send, hop.peer}, 0);
      if (!is_first && extend(hops[last->second].block, hop.block)) return;
      last->second = hops.size();
    }
    hops.push_back(hop);
  }

  const Scope& scope_;
  std::vector<Party> parties_;
  GroupRank me_ = 0;
  std::vector<Cell> sources_, targets_;
  /// No source cell has more in common with a target cell, along any axis.
  Region largest_;
  bool is_small_, adds_;
  /// A large sum that one rank wants: each holder adds up a piece, and then passes it on.
  bool is_shared_reduce_;
  int pieces_ = 1, axis_ = 0;

  Schedule schedule_{.is_relayed = true};
  std::map<int, Round> rounds_;
  std::map<std::tuple<int, bool, int>, size_t> last_hops_;
  int slots_ = 0;
  // These describe the current piece, and are members only to keep their memory.
  Group owner_{{{0, {0}}}, 1};
  std::vector<Edge> edges_;
};

}  // namespace

int axis_to_cut(const Dims& size, int64_t count) {
  const auto* chosen = std::ranges::find_if(
      size, [&](int64_t length) { return length >= 8 * count || length % count == 0; });
  if (chosen == size.end()) chosen = std::ranges::max_element(size);
  return static_cast<int>(chosen - size.begin());
}

bool is_small(const Meta& source, const Meta& target, int64_t ranks) {
  const auto largest_region = [](const Meta& meta) {
    return region(meta, meta.placement().ranks()[0]).numel() * size_of(meta.dtype());
  };
  constexpr int64_t kBytesForEachRank = 8 << 10;
  return std::max(largest_region(source), largest_region(target)) <=
         std::min(kBytesForEachRank * ranks, kMostSmallBytes);
}

std::optional<Schedule> relay(const Scope& scope, int rank, const Machines& machines, Round first) {
  return Relay(scope, rank, machines).schedule(std::move(first));
}

}  // namespace plait::boxing
