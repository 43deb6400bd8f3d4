#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/meta.h"

namespace plait {

/// One bit for each operand, the first in the lowest. Operands past the last bit share it.
using Mask = uint8_t;
inline constexpr Mask kAll = 0xff;
constexpr bool has(Mask mask, size_t operand) { return (mask >> std::min<size_t>(operand, 7)) & 1; }

/// An op's shapes and every way to cut it, as data. The text names the axes of each operand:
///
///   k       a factor. It may be split, in all the operands that have it. An output that lacks it
///           becomes partial, and an input that lacks it is broadcast.
///   d!      a factor that cannot be split.
///   _       an axis of any size that stays whole.
///   ...     any axes, broadcast against those of the other operands.
///   M...    any axes, equal in all operands. The group `sized` has as many as the first of the
///           call's `axes` says. "M...!" cannot be split.
///   ?  *    after an input: it may be left out; it may repeat.
struct Rule {
  std::string_view text;
  std::string_view sized;
  /// If these inputs are all partial, the outputs may stay partial.
  Mask linear = 0;
  /// Inputs that are added to a sum, so that only one rank of a split sum may add them.
  Mask addends = 0;
  /// Inputs whose data is not read. Their layout is a hint, and they are never boxed.
  Mask meta_only = 0;
  /// How the parts of a split, missing factor join. Only a sum is left partial.
  Reduction reduction = Reduction::kSum;
  /// What the text cannot say, for the table of ops.
  std::string_view note;
};

/// A rule applied to the shapes of one call.
struct Factors {
  static constexpr int64_t kNone = -1;
  struct Factor {
    int64_t size;
    bool is_whole = false;
    /// The number of parts must divide this. Zero allows any.
    int64_t divisible = 0;
  };

  std::vector<Factor> factors;
  /// For each axis of each operand, its factor or kNone.
  std::vector<Dims> inputs, outputs;
  /// -1 stands for a size that the text does not give.
  std::vector<Dims> output_shapes;

  int64_t add(Factor factor) {
    factors.push_back(factor);
    return std::ssize(factors) - 1;
  }
};

/// A ValueError if the text is not a rule.
void check_rule_text(const char* op, std::string_view text);

/// Matches the inputs' shapes to the rule, or throws an Error that shows both.
Factors bind_rule(const char* op, const Rule& rule, std::span<const Meta> inputs, int64_t sized);

struct Signature {
  std::vector<Layout> inputs, outputs;
};

/// Along each mesh axis: keeps the first input split that is legal; failing that stays partial if
/// the rule allows; failing that broadcasts. Choosing the cheapest boxing op by op moves more bytes
/// over a whole model.
Signature choose_signature(const Rule& rule, const Factors& factors, std::span<const Meta> inputs);

}  // namespace plait
