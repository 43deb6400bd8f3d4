#include "control/lineage.h"

#include <unordered_set>

#include "core/digest.h"

namespace plait {
namespace {

using Keys = std::unordered_set<Digest>;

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

/// An id is a digest of all that led to it, so the walk can stop at any that the other shares.
const wire::Op* earliest_unshared(const Lineage& own, const Lineage& other, bool with_value) {
  Keys shared{key_of(other.id, with_value)};
  walk_back(other, [&](const wire::Op& op) {
    for (const wire::Id& input : op.inputs()) shared.insert(key_of(input, with_value));
    return true;
  });
  const wire::Op* earliest = nullptr;
  walk_back(own, [&](const wire::Op& op) {
    if (shared.contains(key_of(op.id(), with_value))) return false;
    earliest = &op;
    return true;
  });
  return earliest;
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
  return {earliest_unshared(first, second, with_value),
          earliest_unshared(second, first, with_value)};
}

}  // namespace plait
