#pragma once

#include <array>

#include "core/meta.h"
#include "core/site.h"

namespace plait {

/// A global tensor that an op made or wrote. A report follows these back from a transfer to the
/// first op on which the ranks differ.
struct OpRecord {
  const char* op = "";  ///< Lives as long as the process.
  const Site* site = nullptr;
  Meta meta;
  TensorId id;
  /// The ids of the first inputs; unused ones are zero.
  std::array<TensorId, 4> inputs{};
  /// The first run-time operands, such as the 2 of `x * 2`.
  std::array<Scalar, 2> scalars{};
  int scalar_count = 0;
};

/// What a transfer is for, in the words of a report. Its strings live as long as the process.
struct TransferLabel {
  const char* kind = "";  ///< "all_gather", "send", ...
  const char* op = "";    ///< The user's call: "to_global", "matmul", "barrier", ...
  const Site* site = nullptr;
  Placement group;  ///< The ranks that take part.
  Meta meta;        ///< The tensor that moves, global or local, if there is one.
  Layout target;    ///< The layout that a global tensor moves to.
  TensorId id;      ///< Zero for a local tensor.
};

}  // namespace plait
