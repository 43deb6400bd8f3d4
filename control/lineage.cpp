#include "control/lineage.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "core/digest.h"

namespace plait {
namespace {

using Keys = std::unordered_set<Digest>;
using Ops = std::vector<const wire::Op*>;

Digest key_of(const wire::Id& id, bool with_value = true) {
  return mix(id.structure(), with_value ? id.value() : 0);
}

/// Visits the ops behind a tensor, latest first. `visit` says whether to go on to an op's inputs.
template <class Visit>
void walk_back(const Lineage& lineage, Visit visit) {
  Keys wanted{key_of(lineage.id)};
  const auto& ops = lineage.evidence.ops();
  for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
    if (wanted.erase(key_of(op->id())) == 0 || !visit(*op)) continue;
    for (const wire::Id& input : op->inputs()) wanted.insert(key_of(input));
  }
}

/// Latest first. An id is a digest of all that led to it, so the walk stops at any that is shared.
Ops unshared_ops(const Lineage& own, const Lineage& other, bool with_value) {
  Keys shared{key_of(other.id, with_value)};
  walk_back(other, [&](const wire::Op& op) {
    for (const wire::Id& input : op.inputs()) shared.insert(key_of(input, with_value));
    return true;
  });
  Ops unshared;
  walk_back(own, [&](const wire::Op& op) {
    if (shared.contains(key_of(op.id(), with_value))) return false;
    unshared.push_back(&op);
    return true;
  });
  return unshared;
}

bool has_same_call(const Ops& ops, const wire::Op& call) {
  return std::ranges::any_of(ops, [&](const wire::Op* op) {
    return op->name() == call.name() && op->line() == call.line();
  });
}

const wire::Op* maker_of(const wire::Id& id, const wire::Evidence& evidence) {
  const wire::Op* maker = nullptr;
  walk_back({id, evidence}, [&](const wire::Op& op) {
    maker = &op;
    return false;
  });
  return maker;
}

}  // namespace

Divergence find_divergence(const Lineage& first, const Lineage& second) {
  if (key_of(first.id) == key_of(second.id)) return {};
  if (maker_of(first.id, second.evidence) && maker_of(second.id, first.evidence)) {
    return {maker_of(first.id, second.evidence), maker_of(second.id, first.evidence), true};
  }
  // A rank outside a placement need not know the values, so they count only if nothing else does.
  const bool with_value = first.id.structure() == second.id.structure();
  const Ops firsts = unshared_ops(first, second, with_value);
  const Ops seconds = unshared_ops(second, first, with_value);
  Divergence found{firsts.empty() ? nullptr : firsts.back(),
                   seconds.empty() ? nullptr : seconds.back()};
  if (found.first == nullptr || found.second == nullptr) return found;
  // A call that the other rank made too, only after one of its own, is a victim of that one.
  const bool first_is_common = has_same_call(seconds, *found.first);
  const bool second_is_common = has_same_call(firsts, *found.second);
  if (first_is_common && !second_is_common) found.first = nullptr;
  if (second_is_common && !first_is_common) found.second = nullptr;
  return found;
}

}  // namespace plait
