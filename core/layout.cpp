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
  if (placement_) device_ = placement_.device();
}

Layout Layout::broadcast(Placement placement) {
  Layout layout;
  if (placement) layout.device_ = placement.device();
  layout.placement_ = std::move(placement);
  return layout;
}

Layout Layout::local(DeviceType device) {
  Layout layout;
  layout.device_ = device;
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
  Digest digest = is_global() ? placement_.digest() : static_cast<Digest>(device_);
  for (Sbp one : sbp()) digest = mix(digest, one.code());
  return digest;
}

std::string Layout::sbp_str() const {
  std::string items;
  for (Sbp one : sbp()) items += (items.empty() ? "" : ", ") + one.str();
  return mesh_axes() == 1 ? items : "(" + items + ")";
}

std::string Layout::place_str() const {
  if (!is_global()) return std::string(name_of(device_));
  return text("{}ranks {}", device_ == DeviceType::kCpu ? "" : "cuda ", placement_);
}

std::string Layout::str() const {
  if (is_global()) return text("{} on {}", sbp_str(), place_str());
  return device_ == DeviceType::kCpu ? "local" : text("local on {}", device_);
}

}  // namespace plait
