#pragma once

#include <array>
#include <span>

#include "core/placement.h"

namespace plait {

inline constexpr int kMaxMeshAxes = 6;

/// How a tensor lies along one axis of a placement.
class Sbp {
 public:
  constexpr Sbp() = default;
  static constexpr Sbp split(int axis) { return Sbp(axis); }
  static constexpr Sbp broadcast() { return Sbp(kBroadcast); }
  static constexpr Sbp partial_sum() { return Sbp(kPartialSum); }

  constexpr bool is_split() const { return code_ >= 0; }
  constexpr bool is_broadcast() const { return code_ == kBroadcast; }
  constexpr bool is_partial() const { return code_ == kPartialSum; }
  /// The tensor's axis that is split.
  constexpr int axis() const { return code_; }
  /// One small integer for each SBP.
  constexpr int code() const { return code_; }

  constexpr bool operator==(const Sbp&) const = default;
  std::string str() const;

 private:
  static constexpr int kBroadcast = -1, kPartialSum = -2;
  constexpr explicit Sbp(int code) : code_(static_cast<int16_t>(code)) {}
  int16_t code_ = kBroadcast;
};

/// A placement with one SBP for each of its axes. A local tensor's has only a device type.
class Layout {
 public:
  Layout() = default;
  Layout(Placement placement, std::span<const Sbp> sbp);
  Layout(Placement placement, std::initializer_list<Sbp> sbp)
      : Layout(std::move(placement), std::span(sbp.begin(), sbp.size())) {}
  /// Every rank holds the whole tensor.
  static Layout broadcast(Placement placement);
  static Layout local(DeviceType device);

  bool is_global() const { return static_cast<bool>(placement_); }
  const Placement& placement() const { return placement_; }
  DeviceType device() const { return device_; }
  /// Whether the two differ in their SBPs at most.
  bool lies_with(const Layout& other) const {
    return device_ == other.device_ && placement_ == other.placement_;
  }
  int mesh_axes() const { return is_global() ? placement_.mesh().size() : 0; }
  Sbp operator[](int mesh_axis) const { return sbp_[mesh_axis]; }
  std::span<const Sbp> sbp() const { return {sbp_.data(), static_cast<size_t>(mesh_axes())}; }

  bool has(Sbp sbp) const { return std::ranges::find(this->sbp(), sbp) != this->sbp().end(); }
  bool has_partial() const { return has(Sbp::partial_sum()); }
  Layout with(int mesh_axis, Sbp sbp) const;
  Layout replacing(Sbp from, Sbp to) const;
  /// The layout once the parts are added up: partial_sum becomes broadcast.
  Layout summed() const { return replacing(Sbp::partial_sum(), Sbp::broadcast()); }
  /// The whole tensor on each of the same devices.
  Layout replicated() const { return is_global() ? broadcast(placement_) : *this; }
  /// Broadcast and partial_sum swapped: the layout of a gradient across a local/global cast.
  Layout dual() const;

  Digest digest() const;
  bool operator==(const Layout&) const = default;
  /// The SBPs alone: "split(0)" or "(split(0), broadcast)".
  std::string sbp_str() const;
  /// The devices alone: "ranks [0, 1]", "cuda ranks [0, 1]", or "cpu" for a local tensor.
  std::string place_str() const;
  std::string str() const;

 private:
  Placement placement_;
  std::array<Sbp, kMaxMeshAxes> sbp_{};
  DeviceType device_ = DeviceType::kCpu;
};

}  // namespace plait
