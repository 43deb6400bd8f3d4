#pragma once

#include "core/meta.h"

namespace plait {

/// A block of a tensor.
struct Region {
  Dims offset;
  Dims size;

  static Region whole(const Dims& shape) { return {Dims::filled(shape.size(), 0), shape}; }
  int64_t numel() const { return size.product(); }
  /// Piece `index` of `parts` along `axis`. The first `size % parts` pieces are one longer.
  Region piece(int axis, int64_t parts, int64_t index) const;

  bool operator==(const Region&) const = default;
};

/// The common block, which has a size of zero along some axis if there is none.
Region intersect(const Region& a, const Region& b);

/// The block held at `coordinates` of the mesh. Each mesh axis cuts the piece of the one before.
Region region_at(const Meta& meta, const Dims& coordinates);

/// The block that `rank` holds: all of a local tensor, and sizes of zero outside the placement.
Region region(const Meta& meta, int rank);

/// Whether `rank` has a region: of a local tensor always, and of a global one in its placement.
inline bool is_held(const Meta& meta, int rank) {
  return !meta.is_global() || meta.placement().contains(rank);
}

/// Of the ranks that hold the same values as `rank`, which is in the placement, the first.
int first_replica(const Layout& layout, int rank);

/// Whether `rank` is first along every partial_sum axis, and so takes a whole value's data.
bool holds_first_addend(const Layout& layout, int rank);

}  // namespace plait
