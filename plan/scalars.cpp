#include "plan/scalars.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace plait::plan {
namespace {

using enum Operation;

constexpr double kPastIntegers = 0x1p63;

template <class T>
bool compare(Operation operation, T a, T b) {
  if (operation == kEq || operation == kNe) return (a == b) == (operation == kEq);
  if (operation == kLt || operation == kLe) return a < b || (operation == kLe && a == b);
  return a > b || (operation == kGe && a == b);
}

Number integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return {};
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1 && __builtin_mul_overflow(result, base, &result)) return {};
    if (exponent > 1 && __builtin_mul_overflow(base, base, &base)) return {};
  }
  return result;
}

/// No value if the result is not a 64-bit integer.
Number on_integers(Operation operation, int64_t a, int64_t b) {
  const auto checked = [](bool overflows, const int64_t& x) { return overflows ? Number() : x; };
  int64_t result = 0;
  switch (operation) {
    case kAbs:
      return checked(__builtin_mul_overflow(a, a < 0 ? -1 : 1, &result), result);
    case kInt:
      return a;
    case kAdd:
      return checked(__builtin_add_overflow(a, b, &result), result);
    case kSub:
      return checked(__builtin_sub_overflow(a, b, &result), result);
    case kMul:
      return checked(__builtin_mul_overflow(a, b, &result), result);
    case kPow:
      return integer_power(a, b);
    case kMod:
    case kFloorDiv: {
      if (b == 0 || (a == INT64_MIN && b == -1)) return {};
      const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
      return operation == kMod ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
    }
    default:
      return operation >= kEq ? compare(operation, a, b) : Number();
  }
}

/// The remainder has the sign of the divisor, and the quotient is rounded to match it.
Number divide_floats(Operation operation, double a, double b) {
  // A larger dividend may stand for an integer whose low digits are lost.
  if (b == 0 || std::abs(a) >= kPastIntegers) return {};
  const double rest = std::fmod(a, b);
  const bool rounds_down = rest != 0 && (rest < 0) != (b < 0);
  if (operation == kMod) return std::copysign(rounds_down ? rest + b : rest, b);
  return std::copysign(std::round((a - rest) / b - (rounds_down ? 1 : 0)), a / b);
}

Number on_floats(Operation operation, double a, double b) {
  switch (operation) {
    case kAbs:
      return std::abs(a);
    case kBool:
      return a != 0;
    case kInt:
      if (!std::isfinite(a)) return {};
      return std::abs(a) < kPastIntegers ? Scalar(static_cast<int64_t>(a)) : Scalar(a);
    case kFloat:
      return a;
    case kAdd:
      return a + b;
    case kSub:
      return a - b;
    case kMul:
      return a * b;
    case kPow: {
      const double power = std::pow(a, b);
      return std::isfinite(a) && std::isfinite(b) && !std::isfinite(power) ? Number() : power;
    }
    case kMod:
    case kFloorDiv:
      return divide_floats(operation, a, b);
    case kTrueDiv:
      return b == 0 ? Number() : a / b;
    default:
      return compare(operation, a, b);
  }
}

}  // namespace

Number apply(Operation operation, Number a, Number b) {
  if (operand_count(operation) < 2) b = a;
  if (!a || !b) return {};
  if (!a->is_floating() && !b->is_floating()) {
    if (const Number exact = on_integers(operation, a->as_int(), b->as_int())) return exact;
  }
  return on_floats(operation, a->as_double(), b->as_double());
}

std::vector<Number> evaluate(const Scalars& scalars, std::span<const Number> inputs) {
  PLAIT_ASSERT(inputs.size() == scalars.inputs.size());
  std::vector<Number> values;
  values.reserve(scalars.expressions.size());
  for (const auto& [operation, first, second, constant] : scalars.expressions) {
    values.push_back(operation == kConstant ? constant
                     : operation == kInput  ? inputs[first]
                                            : apply(operation, values[first], values[second]));
  }
  return values;
}

std::vector<int> unmet(const Scalars& scalars, std::span<const Number> values) {
  std::vector<int> found;
  for (const auto& [expression, value] : scalars.conditions) {
    if (!apply(kEq, values[expression], value).value_or(false).as_bool()) {
      found.push_back(expression);
    }
  }
  for (int expression : scalars.numbers) {
    if (!values[expression]) found.push_back(expression);
  }
  for (const Scalars::Count& count : scalars.counts) {
    if (!values[count.next]) found.push_back(count.next);
  }
  return found;
}

std::vector<int> inputs_of(const Scalars& scalars, int expression) {
  std::vector<bool> is_read(expression + 1);
  is_read[expression] = true;
  std::vector<int> inputs;
  for (int index = expression; index >= 0; --index) {
    if (!is_read[index]) continue;
    const Scalars::Expression& read = scalars.expressions.at(index);
    if (read.operation == kInput) inputs.push_back(read.first);
    if (operand_count(read.operation) > 0) is_read[read.first] = true;
    if (operand_count(read.operation) > 1) is_read[read.second] = true;
  }
  std::ranges::sort(inputs);
  return inputs;
}

}  // namespace plait::plan
