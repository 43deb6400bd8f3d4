#include "graph/trace/batch_adjuster.h"

#include "graph/trace/capture.h"
#include "ops/functions.h"
#include "worker/thread_state.h"
#include "worker/worker.h"

namespace plait::graph {
namespace {

/// Nothing for an op that picks elements by an index, or that only serves batch norm.
std::optional<Factors> factors_of_sum(const RecordedCall& call) {
  if (call.op == nullptr) return *call.factors;
  const Op& op = *call.op;
  if (op.rule.reduction != Reduction::kSum || op.stops_gradient || call.inputs.empty() ||
      op.types.find('I') < op.types.find("->")) {
    return std::nullopt;
  }
  std::vector<Meta> metas;
  for (const Tensor& input : call.inputs) metas.push_back(input.meta());
  const Attrs& attrs = *call.attrs;
  Factors factors = bind_rule(op.name, op.rule, metas, attrs.axes.empty() ? 0 : attrs.axes[0]);
  if (op.refine != nullptr) op.refine({op.name, metas, attrs, factors});
  return factors;
}

/// The axes whose split would leave the result a partial sum.
Dims summed_axes(const Factors& factors, size_t input) {
  Dims axes;
  for (int axis = 0; axis < factors.inputs[input].size(); ++axis) {
    const int64_t factor = factors.inputs[input][axis];
    if (factor != Factors::kNone && !factors.factors[factor].is_whole &&
        !factors.outputs[0].contains(factor)) {
      axes.push_back(axis);
    }
  }
  return axes;
}

}  // namespace

void BatchAdjuster::start_probe() {
  probe_.emplace();
  calls_made_.clear();
}

void BatchAdjuster::start_adjusting(BatchSums sums) {
  sums_ = std::move(sums);
  calls_made_.clear();
  scaling_functions_.clear();
}

/// A built-in gradient takes its numbers from the forward pass, so it needs no change of its own.
bool BatchAdjuster::follows_calls() const {
  if ((!probe_ && !sums_) || is_adjusting_ || this_thread.depth > 0) return false;
  const Phase phase = capture_.phase();
  return phase == Phase::kForward || phase == Phase::kEpilogue ||
         (phase == Phase::kBackward && function_ >= 0);
}

CallSite BatchAdjuster::site_of(const char* name) const {
  const Site* site = capture_.worker().site();
  if (site == nullptr) return {name, this_thread.scope};
  return {name, this_thread.scope, site->file, site->call, site->line};
}

ProbedCall::Operand BatchAdjuster::operand(const Tensor& tensor) const {
  return {.buffer = capture_.buffer_of(tensor),
          .shape = tensor.shape(),
          .is_floating = is_floating(tensor.dtype()),
          .is_parameter = is_parameter(tensor)};
}

void BatchAdjuster::note_move(const Tensor& source, const Tensor& target) {
  if (!probe_ || capture_.phase() == Phase::kBackward) return;
  probe_->push_back(
      {.kind = ProbedCall::Kind::kMove, .inputs = {operand(source)}, .outputs = {operand(target)}});
}

void BatchAdjuster::note_use(ProbedCall::Kind kind, std::span<const Tensor> tensors) {
  if (!probe_) return;
  const CallSite site{kind == ProbedCall::Kind::kLoss ? "(loss)" : "(result)"};
  ProbedCall use{.kind = kind, .site = site};
  for (const Tensor& tensor : tensors) use.inputs.push_back(operand(tensor));
  probe_->push_back(std::move(use));
}

void BatchAdjuster::note_call(const CallSite& site, const RecordedCall& call,
                              std::span<const Tensor> results) {
  ProbedCall probed{.site = site,
                    .op = call.op,
                    .scalars = {call.scalars.begin(), call.scalars.end()},
                    .tracks_gradient = this_thread.grad_enabled && results[0].requires_grad(),
                    .function = function_,
                    .is_backward = capture_.phase() == Phase::kBackward};
  const std::optional<Factors> factors = factors_of_sum(call);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    probed.inputs.push_back(operand(call.inputs[i]));
    if (factors) probed.inputs[i].summed = summed_axes(*factors, i);
  }
  for (const Tensor& result : results) probed.outputs.push_back(operand(result));
  const Meta& whole = capture_.tape().buffers[probed.outputs[0].buffer].meta;
  probed.writes_part = call.op != nullptr && results[0].shape().product() < whole.shape().product();
  probe_->push_back(std::move(probed));
}

const Adjustment* BatchAdjuster::adjustment_at(const CallSite& site) {
  if (!sums_) return nullptr;
  const auto found = sums_->adjustments.find(site);
  const size_t occurrence = calls_made_[site];
  if (found == sums_->adjustments.end() || occurrence >= found->second.size()) return nullptr;
  return &found->second[occurrence];
}

std::span<const Scalar> BatchAdjuster::begin_call(const char* name,
                                                  std::span<const Scalar> scalars) {
  if (scalars.empty() || !follows_calls()) return scalars;
  const Adjustment* adjustment = adjustment_at(site_of(name));
  if (adjustment == nullptr || adjustment->scalars.size() != scalars.size()) return scalars;
  // The probe's run-time numbers lie in other slots.
  scalars_.assign(scalars.begin(), scalars.end());
  for (size_t i = 0; i < scalars.size(); ++i) {
    if (scalars[i].slot() < 0) scalars_[i] = adjustment->scalars[i];
  }
  return scalars_;
}

void BatchAdjuster::end_call(const RecordedCall& call, std::span<Tensor> results) {
  if (!follows_calls()) return;
  const CallSite site = site_of(call.name);
  if (probe_) return note_call(site, call, results);
  if (const Adjustment* adjustment = adjustment_at(site)) {
    const Scoped own_calls(is_adjusting_, true);
    if (adjustment->sum == Adjustment::Sum::kTotal) {
      replace_by_total(site, adjustment->total, results[0]);
    } else if (adjustment->sum == Adjustment::Sum::kScaled) {
      const auto is_result = [&](const Tensor& x) { return x->storage == results[0]->storage; };
      const Tensor scaled = results[0] * sums_->scale;
      if (std::ranges::any_of(call.inputs, is_result)) {
        ops::assign(results[0], scaled);
      } else {
        results[0] = scaled;
      }
      scaling_functions_.insert(function_);
    }
    if (adjustment->is_estimate) estimate_buffers_.insert(capture_.buffer_of(results[0]));
  }
  ++calls_made_[site];
}

/// `find_totals_first` moves the additions of all micro-batches ahead of the first copy.
void BatchAdjuster::replace_by_total(const CallSite& site, size_t number, const Tensor& sum) {
  const Scoped no_grad(this_thread.grad_enabled, false);
  Tensor& total = totals_[{site, number}];
  if (!total) {
    total = capture_.add_accumulator(sum.meta(), "total-" + std::to_string(totals_.size() - 1));
    capture_.tape().totals.insert(capture_.buffer_of(total));
  }
  call_into({total}, *capture_.worker().ops().add, {total, ops::reshape(sum, total.shape())});
  ops::assign(sum, ops::reshape(total, sum.shape()));
}

double BatchAdjuster::gradient_scale(int function, const Tensor& output) const {
  const bool is_scaled = scaling_functions_.contains(function) &&
                         estimate_buffers_.contains(capture_.buffer_of(output));
  return is_scaled ? sums_->scale : 1;
}

}  // namespace plait::graph
