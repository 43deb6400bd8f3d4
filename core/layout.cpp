#include "core/layout.h"

#include "core/error.h"

namespace plait {

std::string Sbp::str() const {
  if (is_split()) return text("split({})", axis());
  return is_broadcast() ? "broadcast" : "partial_sum";
}

Layout::Layout(Placement placement, std::span<const Sbp> sbp) : placement_(std::move(placement)) {
  if (std::ssize(sbp) != mesh_axes()) {
    fail("the placement on ranks {} has {} axes but {} SBPs were given; give one for each axis",
         placement_, mesh_axes(), sbp.size());
  }
  std::ranges::copy(sbp, sbp_.begin());
}

Layout Layout::broadcast(Placement placement) {
  Layout layout;
  layout.placement_ = std::move(placement);
  return layout;
}

Layout Layout::with(int mesh_axis, Sbp sbp) const {
  Layout changed = *this;
  changed.sbp_[mesh_axis] = sbp;
  return changed;
}

Layout Layout::replacing(Sbp from, Sbp to) const {
  Layout changed = *this;
  std::replace(changed.sbp_.begin(), changed.sbp_.begin() + mesh_axes(), from, to);
  return changed;
}

Layout Layout::dual() const {
  Layout swapped = replacing(Sbp::broadcast(), Sbp::partial_sum());
  for (int axis = 0; axis < mesh_axes(); ++axis) {
    if (sbp_[axis].is_partial()) swapped.sbp_[axis] = Sbp::broadcast();
  }
  return swapped;
}

Digest Layout::digest() const {
  Digest digest = placement_.digest();
  for (Sbp one : sbp()) digest = mix(digest, one.code());
  return digest;
}

std::string Layout::sbp_str() const {
  std::string items;
  for (Sbp one : sbp()) items += (items.empty() ? "" : ", ") + one.str();
  return mesh_axes() == 1 ? items : "(" + items + ")";
}

std::string Layout::str() const {
  return is_global() ? text("{} on ranks {}", sbp_str(), placement_) : "local";
}

}  // namespace plait
