#pragma once

#include "control/wire.pb.h"

namespace plait {

/// A tensor, and the ops that one rank has on record.
struct Provenance {
  const wire::Id& id;
  const wire::Dump& dump;
};

/// The earliest op behind each of two tensors that is not also behind the other. One is null if its
/// tensor has no such op on record.
struct Divergence {
  const wire::Op* first = nullptr;
  const wire::Op* second = nullptr;
  /// Each rank made both tensors, so it is the choice between them that differs.
  bool swapped = false;
};

Divergence find_divergence(const Provenance& first, const Provenance& second);

/// For two ranks that pass different tensors at `line`: whether the other rank made this one's
/// tensor too, and went on to an unrelated one. The ops behind both are then sound.
bool was_passed_over(const Provenance& own, const Provenance& other, const std::string& line);

}  // namespace plait
