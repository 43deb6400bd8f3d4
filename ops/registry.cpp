#include "ops/registry.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "ops/functions.h"

namespace plait::ops {
namespace {

std::unordered_map<std::string_view, Op>& registry() {
  // Never destroyed: tensors that outlive static objects still point at their ops.
  static auto* const ops = new std::unordered_map<std::string_view, Op>();
  return *ops;
}

}  // namespace

const Op& define(const Op& op) {
  const auto [entry, is_new] = registry().emplace(op.name, op);
  PLAIT_ASSERT(is_new);
  return entry->second;
}

const Op& find(std::string_view name) {
  const auto found = registry().find(name);
  if (found == registry().end()) fail<ValueError>("there is no op named \"{}\"", name);
  return found->second;
}

std::vector<const Op*> all() {
  std::vector<const Op*> ops;
  for (const auto& [name, op] : registry()) ops.push_back(&op);
  std::ranges::sort(ops, {}, [](const Op* op) { return std::string_view(op->name); });
  return ops;
}

BasicOps basics() { return {&find("add"), full, assign, sum_to_shape, cast}; }

}  // namespace plait::ops
