#pragma once

// Finds what micro-batches must do to give the loss of the whole batch.
//
// `build` is probed twice: with the whole batch, and with a micro-batch. A tensor whose shape
// differs between the two has the batch's rows, and a number that differs was worked out from
// their count. An op that sums over the rows is then one of three things:
//
// - The loss is affine in the sum. A micro-batch scales its own sum up to the size of the whole
//   batch, so that the losses, weighted by their rows, average to the whole batch's.
// - The sum needs no gradient and is a factor or a divisor, as a count of labels is. It is added up
//   over all micro-batches before any of them uses it.
// - Anything else couples the rows, as batch norm does, and acts on each micro-batch alone.

#include <map>
#include <vector>

#include "worker/dispatch/op.h"

namespace plait::graph {

/// Where a call was made. The calls of two traces are paired by this and by their order there.
struct CallSite {
  std::string_view op, module, file, function;
  int line = 0;

  // The check takes the 0 in the generated comparison for a pointer.
  // NOLINTNEXTLINE(modernize-use-nullptr)
  auto operator<=>(const CallSite&) const = default;
};

/// One event of a probe.
struct ProbedCall {
  enum class Kind : uint8_t {
    kOp,
    kMove,    ///< A copy or a transfer, which keeps the value.
    kLoss,    ///< A backward pass starts from its input, with the second as the gradient.
    kResult,  ///< `build` returns its input.
  };
  struct Operand {
    int buffer;
    Dims shape;
    /// The axes that the op sums over.
    Dims summed;
    bool is_floating = false, is_parameter = false;
  };

  Kind kind = Kind::kOp;
  CallSite site{};
  /// Null for a custom op.
  const Op* op = nullptr;
  std::vector<Operand> inputs, outputs;
  std::vector<Scalar> scalars;
  /// Whether the rest of the output's buffer keeps its values.
  bool writes_part = false;
  bool tracks_gradient = false;
  /// The call of a user's autograd Function that it is part of, or -1.
  int function = -1;
  bool is_backward = false;
};

using Probe = std::vector<ProbedCall>;

/// What a micro-batch does differently in one call.
struct Adjustment {
  enum class Sum : uint8_t { kOwn, kScaled, kTotal };

  Sum sum = Sum::kOwn;
  /// Which of the whole batch's calls at its site makes the total. That holds for all sizes.
  size_t total = 0;
  /// Those of the whole batch, or none to keep its own.
  std::vector<Scalar> scalars;
  /// Whether the result is affine in scaled sums.
  bool is_estimate = false;
};

struct BatchSums {
  /// The rows of the whole batch over those of the micro-batch.
  double scale = 1;
  std::map<CallSite, std::vector<Adjustment>> adjustments;
  /// For each loss, whether it has the batch's rows.
  std::vector<bool> loss_has_rows;
  /// For each result, whether it is a loss or a mean, which counts by its micro-batch's rows.
  std::vector<bool> result_is_weighted;
  /// For each result, whether it is a count that every micro-batch has for the whole batch.
  std::vector<bool> result_is_total;
  /// Whether some tensor has two axes of rows, as when each row is compared with all.
  bool pairs_rows = false;
};

BatchSums find_batch_sums(const Probe& whole, const Probe& part, double scale);

}  // namespace plait::graph
