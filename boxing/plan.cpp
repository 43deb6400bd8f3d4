#include "boxing/plan.h"

#include "core/error.h"

namespace plait::boxing {
namespace {

/// Whether no data crosses this axis of a placement that stays the same.
bool is_quiet(const Layout& from, const Layout& to, int axis) {
  const Dims& mesh = from.placement().mesh();
  if (mesh[axis] == 1 || from[axis].is_broadcast() || to[axis].is_partial()) return true;
  if (from[axis] != to[axis]) return false;
  // An unchanged split stays put only if it cuts the same piece as before.
  for (int outer = 0; outer < axis; ++outer) {
    if (mesh[outer] > 1 && (from[outer] == from[axis]) != (to[outer] == from[axis])) return false;
  }
  return true;
}

/// The ranks whose coordinates differ from `at` only along `axes`, in mesh order.
std::vector<Dims> neighbours(const Dims& mesh, const Dims& at, const Dims& axes) {
  std::vector<Dims> found{at};
  for (int64_t axis : axes) {
    std::vector<Dims> wider;
    for (const Dims& known : found) {
      for (int64_t i = 0; i < mesh[axis]; ++i) wider.push_back(known.with(axis, i));
    }
    found = std::move(wider);
  }
  return found;
}

/// The facts of a move that all ranks share. Senders and receivers ask it the same questions, so
/// their messages match.
class Route {
 public:
  Route(const Meta& source, const Meta& target)
      : source_(source), target_(target), from_(source.layout()), to_(target.layout()) {
    stays_ = from_.placement() == to_.placement();
    int64_t addends = 1;
    for (int axis = 0; axis < from_.mesh_axes(); ++axis) {
      if (stays_ && is_quiet(from_, to_, axis)) continue;
      crossed_.push_back(axis);
      if (from_[axis].is_partial()) addends *= from_.placement().mesh()[axis];
    }
    reduces_ = addends > 1;
    // Two ranks send no more by swapping whole addends, and a + b is b + a to the bit.
    if (!reduces_ || (stays_ && crossed_.size() == 1 && addends == 2)) return;
    for (int axis = 0; axis < to_.mesh_axes(); ++axis) {
      if (to_[axis].is_broadcast() && (!stays_ || crossed_.contains(axis)))
        sharing_.push_back(axis);
    }
  }

  bool stays() const { return stays_; }
  const Dims& sharing() const { return sharing_; }

  /// False for a receiver whose addend is all zeros.
  bool takes_data(const Dims& receiver) const {
    for (int axis = 0; axis < receiver.size(); ++axis) {
      const bool keeps_own = stays_ && !from_[axis].is_broadcast();
      if (to_[axis].is_partial() && !keeps_own && receiver[axis] != 0) return false;
    }
    return true;
  }

  /// The block that a receiver fills in the first step.
  Region wanted(const Dims& receiver) const {
    Region block = region_at(target_, receiver);
    int64_t count = 1, index = 0;
    for (int64_t axis : sharing_) {
      count *= to_.placement().mesh()[axis];
      index = index * to_.placement().mesh()[axis] + receiver[axis];
    }
    if (count == 1) return block;
    // The outermost axis that cuts fairly evenly gives the longest runs of memory.
    const auto* chosen = std::ranges::find_if(
        block.size, [&](int64_t size) { return size >= 8 * count || size % count == 0; });
    if (chosen == block.size.end()) chosen = std::ranges::max_element(block.size);
    return block.piece(static_cast<int>(chosen - block.size.begin()), count, index);
  }

  /// The block that goes from one rank to another in the first step, if a message does.
  std::optional<Region> message(const Dims& sender, const Dims& receiver) const {
    const Region needed = wanted(receiver);
    const bool needs_data = takes_data(receiver) && (stays_ || needed.numel() > 0);
    if (!needs_data) {
      // A rank that joins from outside learns the tensor's id from a token.
      if (stays_ || from_.placement().rank_at(sender) != from_.placement().ranks()[0]) return {};
      if (from_.placement().contains(to_.placement().rank_at(receiver))) return {};
      return Region::whole(Dims::filled(source_.ndim(), 0));
    }
    if (!stays_ && !is_nearest_replica(sender, receiver)) return {};
    const Region common = intersect(region_at(source_, sender), needed);
    if (!stays_ && common.numel() == 0) return {};
    return common;
  }

  /// The source coordinates of those who may send to `receiver`, and the reverse.
  std::vector<Dims> senders(const Dims& receiver) const {
    return neighbours(from_.placement().mesh(), stays_ ? receiver : from_.placement().mesh(),
                      crossed_);
  }
  std::vector<Dims> receivers(const Dims& sender) const {
    if (stays_) return senders(sender);
    std::vector<Dims> all(to_.placement().size());
    for (int i = 0; i < to_.placement().size(); ++i) all[i] = to_.placement().coordinates(i);
    return all;
  }

  /// Equal for the ranks whose regions are addends or replicas of one block.
  int64_t cell(const Dims& sender) const {
    int64_t index = 0;
    for (int axis = 0; axis < sender.size(); ++axis) {
      if (from_[axis].is_split()) index = index * from_.placement().mesh()[axis] + sender[axis];
    }
    return index;
  }

  Kind kind() const {
    if (!stays_) {
      const bool to_all = to_ == Layout::broadcast(to_.placement()) && to_.placement().size() > 1;
      return from_.placement().size() == 1 && to_all ? Kind::kBroadcast : Kind::kPointToPoint;
    }
    if (crossed_.empty()) return Kind::kLocal;
    const auto replicates = [&](int64_t axis) { return to_[axis].is_broadcast(); };
    if (std::ranges::all_of(crossed_, replicates)) {
      return reduces_ ? Kind::kAllReduce : Kind::kAllGather;
    }
    return reduces_ ? Kind::kReduceScatter : Kind::kAllToAll;
  }

 private:
  /// A receiver that holds some of the source reads from its own replica, so it never receives what
  /// it has. The others are spread over the replicas.
  bool is_nearest_replica(const Dims& sender, const Dims& receiver) const {
    const Placement& holders = from_.placement();
    const int rank = to_.placement().rank_at(receiver);
    const int index = holders.index_of(rank);
    const Dims own = index >= 0 ? holders.coordinates(index) : Dims();
    int64_t turn = to_.placement().index_of(rank);
    for (int axis = sender.size() - 1; axis >= 0; --axis) {
      if (!from_[axis].is_broadcast()) continue;
      if (sender[axis] != (index >= 0 ? own[axis] : turn % holders.mesh()[axis])) return false;
      turn /= holders.mesh()[axis];
    }
    return true;
  }

  const Meta &source_, &target_;
  const Layout &from_, &to_;
  bool stays_, reduces_;
  Dims crossed_;  // source mesh axes that data crosses
  Dims sharing_;  // target mesh axes whose replicas share the adding
};

void plan_arrivals(const Route& route, const Dims& me, int rank, Plan& plan) {
  struct Part {
    int64_t cell;
    bool is_remote;
    Message message;
  };
  std::vector<Part> parts;
  for (const Dims& sender : route.senders(me)) {
    const int peer = plan.source.placement().rank_at(sender);
    if (const auto block = route.message(sender, me)) {
      parts.push_back({route.cell(sender), peer != rank, {peer, *block}});
    }
  }
  // A fixed order of addends, this rank's first, makes a sum repeat exactly.
  std::ranges::stable_sort(parts, {}, [](const Part& p) { return std::pair(p.cell, p.is_remote); });

  int64_t covered = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [peer, block] = parts[i].message;
    const bool is_first = i == 0 || parts[i - 1].cell != parts[i].cell;
    const bool is_last = i + 1 == parts.size() || parts[i + 1].cell != parts[i].cell;
    if (is_first) covered += block.numel();
    if (peer == rank) {
      if (is_last) plan.own_block = block;
    } else if (is_first) {
      plan.arrivals.push_back({peer, block, Arrival::Onto::kNothing});
    } else {
      const bool follows_own = !parts[i - 1].is_remote;
      plan.arrivals.push_back(
          {peer, block, follows_own ? Arrival::Onto::kOwnAddend : Arrival::Onto::kPreviousArrival});
    }
  }
  plan.zero_first = covered < plan.wanted.numel();
}

Placement group_of(const Route& route, const Plan& plan, const Dims& me) {
  const Placement& from = plan.source.placement();
  std::vector<int> ranks;
  if (route.stays()) {
    for (const Dims& at : route.senders(me)) ranks.push_back(from.rank_at(at));
  } else {
    ranks = from.ranks();
    for (int rank : plan.target.placement().ranks()) {
      if (!from.contains(rank)) ranks.push_back(rank);
    }
  }
  const Dims mesh{std::ssize(ranks)};
  return {from.device(), std::move(ranks), mesh};
}

/// A tensor of no dimensions has no empty block to send, so it is planned as a vector of one.
Meta at_least_vector(const Meta& meta) {
  return meta.ndim() > 0 ? meta : Meta({1}, meta.dtype(), meta.layout());
}

}  // namespace

Plan plan(const Meta& source, const Layout& target, int rank) {
  Plan plan{.source = source, .target = source.with(target)};
  const Meta from = at_least_vector(plan.source), to = at_least_vector(plan.target);
  const Route route(from, to);
  const int source_index = from.placement().index_of(rank);
  const int target_index = to.placement().index_of(rank);
  plan.kind = route.kind();
  plan.holds_source = source_index >= 0;
  plan.holds_target = target_index >= 0;
  plan.source_region = region(from, rank);
  plan.target_region = plan.wanted = region(to, rank);

  if (plan.holds_source) {
    const Dims me = from.placement().coordinates(source_index);
    for (const Dims& receiver : route.receivers(me)) {
      const int peer = to.placement().rank_at(receiver);
      if (peer == rank) continue;
      if (const auto block = route.message(me, receiver)) plan.sends.push_back({peer, *block});
    }
  }
  Dims me;
  if (plan.holds_target) {
    me = to.placement().coordinates(target_index);
    if (route.takes_data(me)) {
      plan.wanted = route.wanted(me);
      for (const Dims& replica : neighbours(to.placement().mesh(), me, route.sharing())) {
        if (replica == me) continue;
        plan.shares.push_back({to.placement().rank_at(replica), route.wanted(replica)});
      }
    }
    plan_arrivals(route, me, rank, plan);
  }
  if (plan.has_messages()) plan.group = group_of(route, plan, me);
  return plan;
}

bool Plan::is_slice() const {
  for (int axis = 0; axis < target.layout().mesh_axes(); ++axis) {
    if (target.layout()[axis].is_partial() && !source.layout()[axis].is_partial()) return false;
  }
  return !communicates();
}

int64_t Plan::received_bytes() const {
  int64_t count = 0;
  for (const Arrival& arrival : arrivals) count += arrival.block.numel();
  for (const Message& share : shares) count += share.block.numel();
  return count * size_of(source.dtype());
}

const char* Plan::kind_name() const {
  constexpr const char* kNames[] = {"local",          "all_reduce", "all_gather",
                                    "reduce_scatter", "all_to_all", "broadcast"};
  if (kind == Kind::kPointToPoint) return arrivals.empty() && shares.empty() ? "send" : "recv";
  return kNames[static_cast<int>(kind)];
}

std::string Plan::str() const {
  const auto spell = [](const Region& block) { return text("{} at {}", block.size, block.offset); };
  std::string lines = text("{}: {} -> {}\n", kind_name(), source, target.layout());
  if (zero_first) lines += text("zero {}\n", spell(wanted));
  if (own_block) lines += text("keep {}\n", spell(*own_block));
  for (const auto& [peer, block] : sends) lines += text("send {} to {}\n", spell(block), peer);
  for (const auto& [peer, block, onto] : arrivals) {
    const char* verb = onto == Arrival::Onto::kNothing ? "take" : "add";
    lines += text("{} {} from {}\n", verb, spell(block), peer);
  }
  for (const auto& [peer, block] : shares) {
    lines += text("swap {} for {} with {}\n", spell(wanted), spell(block), peer);
  }
  return lines;
}

}  // namespace plait::boxing
