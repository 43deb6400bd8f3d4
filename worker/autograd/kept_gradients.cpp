#include "worker/autograd/kept_gradients.h"

#include "worker/autograd/autograd.h"
#include "worker/comm/pod.h"

namespace plait {
namespace {

thread_local KeptGradients* current_pass = nullptr;

bool is_stale(const Tensor& owner) {
  return owner->grad_slot && owner->grad_slot->grad && owner->grad_slot->pending;
}

bool is_kept_here(const Tensor& owner) { return !owner->grad_slot->grad.is_exclusive(); }

/// One rank may keep a gradient alone, as for a log, so the ranks that would reduce it ask each
/// other.
void settle_on_one_placement(const std::vector<Tensor>& owners, const Placement& placement) {
  Worker& worker = owners[0].worker();
  const bool asks = placement.size() > 1 && placement.contains(worker.rank());
  std::vector<std::byte> answers(owners.size() * (asks ? placement.size() : 1));
  const size_t own = asks ? owners.size() * placement.index_of(worker.rank()) : 0;
  for (size_t i = 0; i < owners.size(); ++i) answers[own + i] = std::byte{is_kept_here(owners[i])};
  if (asks) all_gather_bytes(worker, "backward", placement, answers);

  std::vector<Tensor> kept;
  for (size_t i = 0; i < owners.size(); ++i) {
    std::byte any{};
    for (size_t at = i; at < answers.size(); at += owners.size()) any |= answers[at];
    if (any != std::byte{}) kept.push_back(owners[i]);
  }
  settle_grads(kept);
}

}  // namespace

KeptGradients::KeptGradients() : current_(current_pass, this) {}

KeptGradients::~KeptGradients() {
  for (const Tensor& owner : owners_) {
    if (is_stale(owner) && is_kept_here(owner)) owner->grad_slot->pending = {};
  }
}

void KeptGradients::note(const Tensor& owner) {
  if (current_pass != nullptr) current_pass->owners_.push_back(owner);
}

void KeptGradients::settle() { settle_kept_grads(std::exchange(owners_, {})); }

void settle_kept_grads(std::span<const Tensor> owners) {
  std::vector<std::pair<Placement, std::vector<Tensor>>> groups;
  for (const Tensor& owner : owners) {
    if (!is_stale(owner) || !owner->grad_slot->pending.is_global()) continue;
    const Placement& placement = owner->grad_slot->pending.placement();
    auto group = std::ranges::find(groups, placement, [](const auto& one) { return one.first; });
    if (group == groups.end()) group = groups.insert(group, {placement, {}});
    group->second.push_back(owner);
  }
  for (const auto& [placement, members] : groups) settle_on_one_placement(members, placement);
}

}  // namespace plait
