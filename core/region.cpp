#include "core/region.h"

namespace plait {

Region Region::piece(int axis, int64_t parts, int64_t index) const {
  const int64_t base = size[axis] / parts, longer = size[axis] % parts;
  return {offset.with(axis, offset[axis] + index * base + std::min(index, longer)),
          size.with(axis, base + (index < longer ? 1 : 0))};
}

Region intersect(const Region& a, const Region& b) {
  Region common = a;
  for (int axis = 0; axis < a.size.size(); ++axis) {
    const int64_t end = std::min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]);
    common.offset[axis] = std::max(a.offset[axis], b.offset[axis]);
    common.size[axis] = std::max<int64_t>(end - common.offset[axis], 0);
  }
  return common;
}

Region region_at(const Meta& meta, const Dims& coordinates) {
  Region block = Region::whole(meta.shape());
  for (int mesh_axis = 0; mesh_axis < coordinates.size(); ++mesh_axis) {
    const Sbp sbp = meta.layout()[mesh_axis];
    if (!sbp.is_split()) continue;
    block = block.piece(sbp.axis(), meta.placement().mesh()[mesh_axis], coordinates[mesh_axis]);
  }
  return block;
}

Region region(const Meta& meta, int rank) {
  if (!meta.is_global()) return Region::whole(meta.shape());
  const int index = meta.placement().index_of(rank);
  if (index < 0) return Region::whole(Dims::filled(meta.ndim(), 0));
  return region_at(meta, meta.placement().coordinates(index));
}

int first_replica(const Layout& layout, int rank) {
  const Placement& placement = layout.placement();
  Dims at = placement.coordinates(placement.index_of(rank));
  for (int mesh_axis = 0; mesh_axis < at.size(); ++mesh_axis) {
    if (layout[mesh_axis].is_broadcast()) at[mesh_axis] = 0;
  }
  return placement.rank_at(at);
}

bool holds_first_addend(const Layout& layout, int rank) {
  if (!layout.has_partial()) return true;
  const int index = layout.placement().index_of(rank);
  if (index < 0) return false;
  const Dims at = layout.placement().coordinates(index);
  for (int mesh_axis = 0; mesh_axis < at.size(); ++mesh_axis) {
    if (layout[mesh_axis].is_partial() && at[mesh_axis] != 0) return false;
  }
  return true;
}

}  // namespace plait
