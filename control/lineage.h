#pragma once

#include "control/wire.pb.h"

namespace plait {

/// One rank's account of a tensor.
struct Lineage {
  const wire::Id& id;
  const wire::Evidence& evidence;
};

/// The earliest op behind each of two tensors that is not also behind the other. One is null if its
/// tensor has no such op on record.
struct Divergence {
  const wire::Op* first = nullptr;
  const wire::Op* second = nullptr;
  /// Each rank made both tensors, so it is the choice between them that differs.
  bool swapped = false;
};

Divergence find_divergence(const Lineage& first, const Lineage& second);

}  // namespace plait
