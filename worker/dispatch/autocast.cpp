#include "worker/dispatch/autocast.h"

#include "worker/thread_state.h"
#include "worker/worker.h"

namespace plait {
namespace {

/// Autocast leaves float64, integers and bools alone.
bool is_eligible(DType dtype) { return is_16_bit_float(dtype) || dtype == DType::kFloat32; }

DType wanted_dtype(Precision precision, DType widest, DType narrow) {
  if (precision == Precision::kWidestInput) return widest;
  return precision == Precision::k16Bits ? narrow : DType::kFloat32;
}

const Autocast& autocast_on(DeviceType device) {
  return this_thread.autocast[static_cast<size_t>(device)];
}

}  // namespace

DType autocast_dtype(Precision precision, DType given, DeviceType device) {
  const Autocast& autocast = autocast_on(device);
  if (autocast.mode != Autocast::Mode::kOn || !is_eligible(given)) return given;
  return wanted_dtype(precision, given, autocast.dtype);
}

Tensors autocast_inputs(const Op& op, std::span<const Tensor> inputs) {
  Tensors converted(inputs.begin(), inputs.end());
  const Autocast& autocast = autocast_on(inputs[0].device());
  if (autocast.mode == Autocast::Mode::kOff) return converted;

  // The other inputs, such as statistics, have a dtype of their own on purpose.
  SmallVector<size_t> common;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (op.type_of_input(i) == 'T' && is_eligible(inputs[i].dtype())) common.push_back(i);
  }
  if (common.empty()) return converted;
  DType widest = inputs[common[0]].dtype();
  bool are_mixed = false;
  for (size_t i : common) {
    are_mixed |= inputs[i].dtype() != widest;
    widest = promote(widest, inputs[i].dtype());
  }
  if (autocast.mode == Autocast::Mode::kMixedInputsOnly && !are_mixed) return converted;

  const DType wanted = wanted_dtype(op.precision, widest, autocast.dtype);
  for (size_t i : common) {
    // As in `x @ x`, a tensor that comes twice is cast once.
    const size_t first =
        *std::ranges::find_if(common, [&](size_t other) { return inputs[other].is(inputs[i]); });
    converted[i] = first < i ? converted[first] : inputs[i].worker().ops().cast(inputs[i], wanted);
  }
  return converted;
}

}  // namespace plait
