#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/dims.h"

namespace plait {

enum class DeviceType : uint8_t { kCpu, kCuda };

constexpr std::string_view name_of(DeviceType type) {
  return type == DeviceType::kCpu ? "cpu" : "cuda";
}

/// A device type and an N-D array of ranks. Copies share one immutable value.
class Placement {
 public:
  /// No placement: that of a local tensor.
  Placement() = default;
  /// `ranks` fill the `mesh` in row-major order.
  Placement(DeviceType device, std::vector<int> ranks, const Dims& mesh);
  /// Ranks 0 to `count` - 1 in a line.
  static Placement first_ranks(int count, DeviceType device = DeviceType::kCpu);

  explicit operator bool() const { return data_ != nullptr; }
  DeviceType device() const { return data_->device; }
  const std::vector<int>& ranks() const { return data_->ranks; }
  const Dims& mesh() const { return data_->mesh; }
  int size() const { return static_cast<int>(data_->ranks.size()); }
  int highest_rank() const { return data_->by_rank.back().first; }
  Digest digest() const { return data_ ? data_->digest : 0; }

  /// The position of `rank` in `ranks()`, or -1.
  int index_of(int rank) const;
  bool contains(int rank) const { return index_of(rank) >= 0; }
  Dims coordinates(int index) const;
  int rank_at(const Dims& coordinates) const;

  /// The same ranks, on another type of device.
  Placement on(DeviceType type) const {
    return type == device() ? *this : Placement(type, ranks(), mesh());
  }

  bool operator==(const Placement& other) const;
  /// The ranks as nested lists, such as "[[0, 1], [2, 3]]".
  std::string str() const;

 private:
  struct Data {
    DeviceType device;
    std::vector<int> ranks;
    Dims mesh;
    std::vector<std::pair<int, int>> by_rank;  // (rank, index), sorted
    Digest digest;
  };
  std::shared_ptr<const Data> data_;
};

}  // namespace plait
