#include "boxing/run.h"

#include "kernels/elementwise.h"

namespace plait::boxing {
namespace {

/// `block` within the memory that holds `held`.
View locate(const View& memory, const Region& held, const Region& block) {
  Dims offset = block.offset;
  for (int axis = 0; axis < offset.size(); ++axis) offset[axis] -= held.offset[axis];
  return (memory.ndim() > 0 ? memory : memory.expanded({1})).block(offset, block.size);
}

View in_source(const Move& move, const Region& block) {
  return locate(move.source, move.plan->source_region, block);
}

View in_target(const Move& move, const Region& block) {
  return locate(move.target, move.plan->target_region, block);
}

Token token_for(const Move& move, Reduction reduction, int step) {
  return {mix(move.id.structure, move.plan->source.digest(), move.plan->target.digest(),
              static_cast<int>(reduction), step),
          move.id.value};
}

int add_label(Exchange& exchange, const Move& move, const Cause& cause) {
  const Plan& plan = *move.plan;
  exchange.labels.push_back({plan.kind_name(), cause.op, cause.site, plan.group, plan.source,
                             plan.target.layout(), move.id});
  return static_cast<int>(exchange.labels.size()) - 1;
}

void do_local_work(Stream& stream, const Move& move) {
  const Plan& plan = *move.plan;
  if (plan.zero_first) kernels::fill(stream, 0, in_target(move, plan.wanted));
  if (!plan.own_block || plan.own_block->numel() == 0) return;
  const View from = in_source(move, *plan.own_block), to = in_target(move, *plan.own_block);
  if (!same_elements(from, to)) kernels::copy(stream, from, to);
}

void add_first_step(Exchange& exchange, const Move& move, const Cause& cause, Reduction reduction,
                    std::optional<Digest>* adopted_value) {
  const Plan& plan = *move.plan;
  const Token token = token_for(move, reduction, 1);
  const int label = add_label(exchange, move, cause);
  for (const auto& [peer, block] : plan.sends) {
    exchange.sends.push_back({peer, token, in_source(move, block), label});
  }
  // Only two ranks that swap whole addends receive into memory that they also send.
  const bool overwrites_send =
      plan.shares.empty() && plan.sends.size() == 1 && may_overlap(move.source, move.target);
  for (const auto& [peer, block, onto] : plan.arrivals) {
    Receive receive{.peer = peer,
                    .token = token,
                    .data = in_target(move, block),
                    .label = label,
                    .reduction = reduction,
                    .adopted_value = adopted_value};
    if (onto == Arrival::Onto::kOwnAddend) receive.base = in_source(move, block);
    if (onto == Arrival::Onto::kPreviousArrival) {
      receive.base = receive.data;
      receive.after_receive = static_cast<int>(exchange.receives.size()) - 1;
    }
    if (overwrites_send) receive.after_send = static_cast<int>(exchange.sends.size()) - 1;
    exchange.receives.push_back(receive);
  }
}

void add_second_step(Exchange& exchange, const Move& move, const Cause& cause,
                     Reduction reduction) {
  const Token token = token_for(move, reduction, 2);
  const int label = add_label(exchange, move, cause);
  for (const auto& [peer, share] : move.plan->shares) {
    exchange.sends.push_back({peer, token, in_target(move, move.plan->wanted), label});
    exchange.receives.push_back({peer, token, in_target(move, share), label});
  }
}

}  // namespace

Event run(Transport& transport, Stream& stream, std::span<Move> moves, const Cause& cause,
          Reduction reduction) {
  Exchange first, second;
  std::vector<std::optional<Digest>> adopted;
  for (size_t i = 0; i < moves.size(); ++i) {
    const Plan& plan = *moves[i].plan;
    do_local_work(stream, moves[i]);
    if (plan.sends.empty() && plan.arrivals.empty()) continue;
    if (!plan.holds_source) adopted.resize(moves.size());
    add_first_step(first, moves[i], cause, reduction, plan.holds_source ? nullptr : &adopted[i]);
  }
  if (!first.labels.empty()) {
    const Event done = transport.exchange(stream, std::move(first));
    if (!adopted.empty()) done.wait();
  }
  for (size_t i = 0; i < moves.size(); ++i) {
    if (!adopted.empty()) moves[i].id.value = adopted[i].value_or(moves[i].id.value);
    if (!moves[i].plan->shares.empty()) add_second_step(second, moves[i], cause, reduction);
  }
  return second.labels.empty() ? stream.record() : transport.exchange(stream, std::move(second));
}

View slice(const Plan& plan, const View& source) {
  return source.ndim() > 0 ? locate(source, plan.source_region, plan.target_region) : source;
}

}  // namespace plait::boxing
