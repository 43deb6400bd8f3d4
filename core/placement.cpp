#include "core/placement.h"

#include <numeric>

#include "core/error.h"
#include "core/layout.h"

namespace plait {

Placement::Placement(DeviceType device, std::vector<int> ranks, const Dims& mesh) {
  if (ranks.empty() || mesh.empty()) fail("placement: ranks must be a list of at least one rank");
  if (mesh.size() > kMaxMeshAxes) {
    fail("placement: ranks has {} axes, but the limit is {}", mesh.size(), kMaxMeshAxes);
  }
  if (mesh.product() != std::ssize(ranks)) {
    fail("placement: {} ranks do not fill a mesh of shape {}", ranks.size(), mesh);
  }
  Data data{device, std::move(ranks), mesh, {}, mix(mesh.digest(), static_cast<int>(device))};
  for (int rank : data.ranks) {
    if (rank < 0) fail("placement: rank {} is negative", rank);
    data.by_rank.emplace_back(rank, data.by_rank.size());
    data.digest = mix(data.digest, rank);
  }
  std::sort(data.by_rank.begin(), data.by_rank.end());
  const auto twice = std::adjacent_find(data.by_rank.begin(), data.by_rank.end(),
                                        [](auto a, auto b) { return a.first == b.first; });
  if (twice != data.by_rank.end()) fail("placement: rank {} is listed twice", twice->first);
  data_ = std::make_shared<const Data>(std::move(data));
}

Placement Placement::first_ranks(int count, DeviceType device) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {device, std::move(ranks), {count}};
}

int Placement::index_of(int rank) const {
  const auto& sorted = data_->by_rank;
  const auto found = std::lower_bound(sorted.begin(), sorted.end(), std::pair(rank, 0));
  return found != sorted.end() && found->first == rank ? found->second : -1;
}

Dims Placement::coordinates(int index) const {
  Dims coordinates = mesh();
  for (int axis = mesh().size() - 1; axis >= 0; --axis) {
    coordinates[axis] = index % mesh()[axis];
    index /= mesh()[axis];
  }
  return coordinates;
}

int Placement::rank_at(const Dims& coordinates) const {
  int64_t index = 0;
  for (int axis = 0; axis < mesh().size(); ++axis) index = index * mesh()[axis] + coordinates[axis];
  return ranks()[index];
}

bool Placement::operator==(const Placement& other) const {
  if (data_ == other.data_) return true;
  return data_ && other.data_ && digest() == other.digest() && device() == other.device() &&
         mesh() == other.mesh() && ranks() == other.ranks();
}

std::string Placement::str() const {
  std::string result;
  for (int index = 0; index < size(); ++index) {
    const Dims at = coordinates(index);
    int opened = 0;
    while (opened < at.size() && at[at.size() - 1 - opened] == 0) ++opened;
    if (index > 0) result += std::string(opened, ']') + ", ";
    result += std::string(opened, '[') + std::to_string(ranks()[index]);
  }
  return result + std::string(mesh().size(), ']');
}

}  // namespace plait
