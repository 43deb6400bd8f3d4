#include "control/report/divergence.h"

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "core/digest.h"

namespace plait {
namespace {

using Ids = std::vector<const wire::Id*>;
using Ops = std::vector<const wire::Op*>;

/// A set of ids. A rank outside a placement need not know their values, so those may be left out.
class IdSet {
 public:
  explicit IdSet(bool with_values = true) : with_values_(with_values) {}

  void add(const wire::Id& id) { keys_.insert(key_of(id)); }
  bool take(const wire::Id& id) { return keys_.erase(key_of(id)) > 0; }
  bool has(const wire::Id& id) const { return keys_.contains(key_of(id)); }
  bool empty() const { return keys_.empty(); }

 private:
  Digest key_of(const wire::Id& id) const {
    return mix(id.structure(), with_values_ ? id.value() : 0);
  }

  bool with_values_;
  std::unordered_set<Digest> keys_;
};

struct Ancestry {
  Ops ops;               ///< Latest first.
  bool has_gap = false;  ///< Some id in it is the result of no op on record.
};

/// An id is a digest of all that led to it, so the walk can stop at any that is `shared`.
Ancestry walk_back(const Ids& roots, const wire::Dump& dump, const IdSet& shared) {
  IdSet wanted;
  const auto want = [&](const wire::Id& id) {
    if (!shared.has(id)) wanted.add(id);
  };
  for (const wire::Id* root : roots) want(*root);
  Ancestry found;
  for (auto op = dump.ops().rbegin(); op != dump.ops().rend(); ++op) {
    if (!wanted.take(op->id())) continue;
    found.ops.push_back(&*op);
    std::ranges::for_each(op->inputs(), want);
  }
  found.has_gap = !wanted.empty();
  return found;
}

Ancestry unshared_ancestry(const Provenance& own, const Provenance& other, bool with_values) {
  IdSet shared(with_values);
  shared.add(other.id);
  for (const wire::Op* op : walk_back({&other.id}, other.dump, IdSet()).ops) {
    for (const wire::Id& input : op->inputs()) shared.add(input);
  }
  return walk_back({&own.id}, own.dump, shared);
}

/// A write changes the id of every view of that memory, and no record links the two. So this starts
/// from all the writes that the other rank did not make as well.
Ancestry unshared_ancestry_of_writes(const Provenance& own, const Provenance& other,
                                     bool with_values) {
  IdSet shared(with_values);
  for (const wire::Op& op : other.dump.ops()) {
    shared.add(op.id());
    for (const wire::Id& input : op.inputs()) shared.add(input);
  }
  const auto& ops = own.dump.ops();
  // If the records are full, this rank's may reach further back than the other's.
  auto op = std::ranges::find_if(ops, [&](const wire::Op& one) { return shared.has(one.id()); });
  Ids roots{&own.id};
  for (; op != ops.end(); ++op) {
    if (op->is_written()) roots.push_back(&op->id());
  }
  return walk_back(roots, own.dump, shared);
}

const wire::Op* maker_of(const wire::Id& id, const wire::Dump& dump) {
  const Ops ops = walk_back({&id}, dump, IdSet()).ops;
  return ops.empty() ? nullptr : ops.front();
}

/// What the tensor was before the ops of `line`, such as the detach() inside item().
const wire::Id& id_before(const std::string& line, const Provenance& tensor) {
  const wire::Id* id = &tensor.id;
  for (const wire::Op* op : walk_back({id}, tensor.dump, IdSet()).ops) {
    if (op->line() != line || op->inputs().empty()) break;
    id = &op->inputs(0);
  }
  return *id;
}

bool has_same_call(const Ops& ops, const wire::Op& call) {
  return std::ranges::any_of(ops, [&](const wire::Op* op) {
    return op->name() == call.name() && op->line() == call.line();
  });
}

Divergence earliest_of(const Ops& firsts, const Ops& seconds) {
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

}  // namespace

Divergence find_divergence(const Provenance& first, const Provenance& second) {
  // The values count only if nothing else differs.
  const bool with_values = first.id.structure() == second.id.structure();
  if (with_values && first.id.value() == second.id.value()) return {};
  const wire::Op* first_elsewhere = maker_of(first.id, second.dump);
  const wire::Op* second_elsewhere = maker_of(second.id, first.dump);
  if (first_elsewhere && second_elsewhere) return {first_elsewhere, second_elsewhere, true};

  const Ancestry firsts = unshared_ancestry(first, second, with_values);
  const Ancestry seconds = unshared_ancestry(second, first, with_values);
  if (!firsts.has_gap && !seconds.has_gap) return earliest_of(firsts.ops, seconds.ops);
  return earliest_of(unshared_ancestry_of_writes(first, second, with_values).ops,
                     unshared_ancestry_of_writes(second, first, with_values).ops);
}

bool was_passed_over(const Provenance& own, const Provenance& other, const std::string& line) {
  const Provenance source{id_before(line, own), own.dump};
  const Provenance other_source{id_before(line, other), other.dump};
  if (maker_of(source.id, other.dump) == nullptr) return false;
  // A tensor that the other's comes from, or that was written to, was changed and not passed over.
  const Ancestry before = unshared_ancestry(source, other_source, true);
  const Ancestry after = unshared_ancestry(other_source, source, true);
  return !before.ops.empty() && !after.ops.empty() && !after.has_gap;
}

}  // namespace plait
