#pragma once

// The numbers that change from run to run, such as a learning rate or Adam's step count.
//
// A trace records the arithmetic that Python does on them as expressions. Before each run, the
// program that runs the plan looks up the inputs, and `evaluate` works out the rest.

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace plait::plan {

/// It has no value if an input is missing, or where Python would raise or give a complex number.
using Number = std::optional<Scalar>;

// Files store the values of these two enums, so new ones go at the end.
enum class Source : uint8_t { kSetting, kState, kFirstUpdate, kLossScale, kArgument, kAttribute };
// clang-format off
enum class Operation : uint8_t {
  kInput, kConstant, kAbs, kBool, kInt, kFloat,
  kAdd, kSub, kMul, kPow, kMod, kFloorDiv, kTrueDiv, kEq, kNe, kLt, kLe, kGt, kGe };
inline constexpr std::array kSourceNames{
  "setting", "state", "first update", "loss scale", "argument", "attribute"};
inline constexpr std::array kOperationNames{
  "input", "constant", "abs", "bool", "int", "float",
  "add", "sub", "mul", "pow", "mod", "floordiv", "truediv", "eq", "ne", "lt", "le", "gt", "ge"};
// clang-format on

constexpr int operand_count(Operation operation) {
  return operation >= Operation::kAdd ? 2 : operation >= Operation::kAbs ? 1 : 0;
}

struct Scalars {
  struct Input {
    Source source = Source::kSetting;
    int optimizer = 0;
    /// Of the setting's group, the state's parameter, the float argument or the attribute.
    int index = 0;
    std::string key;
    /// Of a setting or state that is a tuple, such as Adam's betas; otherwise -1.
    int item = -1;
    /// The value of state that does not exist yet.
    Number fallback;
  };
  struct Expression {
    Operation operation = Operation::kConstant;
    /// Earlier expressions. For `kInput`, `first` is the input.
    int first = 0, second = 0;
    Scalar constant;
  };
  /// The trace branched on the expression, so the plan is right only while it has this value.
  struct Condition {
    int expression = 0;
    Scalar value;
  };
  /// A number in an optimizer's state, and the expression for its value after an update.
  struct Count {
    int optimizer = 0, parameter = 0;
    std::string key;
    int next = 0;
  };

  std::vector<Input> inputs;
  std::vector<Expression> expressions;
  /// The expression for each `number_slot`.
  std::vector<int> numbers;
  std::vector<Condition> conditions;
  std::vector<Count> counts;
};

/// As Python computes it, except that an integer too large for 64 bits becomes a float. An
/// operation with one operand ignores `b`.
Number apply(Operation operation, Number a, Number b);

/// The value of every expression, given that of every input.
std::vector<Number> evaluate(const Scalars& scalars, std::span<const Number> inputs);

/// The expressions that keep the plan from running with `values`: conditions that do not hold, and
/// numbers and counts that have no value.
std::vector<int> unmet(const Scalars& scalars, std::span<const Number> values);

/// The inputs that an expression depends on, in order.
std::vector<int> inputs_of(const Scalars& scalars, int expression);

}  // namespace plait::plan
