#pragma once

#include <optional>
#include <unordered_set>

#include "graph/trace/batch_sums.h"
#include "worker/dispatch/recorder.h"

namespace plait::graph {

class Capture;

/// Follows the calls of a trace with micro-batches. It notes them in a probe, and in the real trace
/// makes the changes that `find_batch_sums` found.
class BatchAdjuster {
 public:
  explicit BatchAdjuster(Capture& capture) : capture_(capture) {}

  /// One of these starts each run of `build`.
  void start_probe();
  void start_adjusting(BatchSums sums);
  Probe take_probe() { return *std::exchange(probe_, std::nullopt); }

  void note_parameter(const Tensor& parameter) { parameters_.insert(parameter->storage.get()); }
  bool is_parameter(const Tensor& x) const { return parameters_.contains(x->storage.get()); }
  void note_move(const Tensor& source, const Tensor& target);
  /// `kind` is a loss, which may have its gradient with it, or a result.
  void note_use(ProbedCall::Kind kind, std::span<const Tensor> tensors);

  std::span<const Scalar> begin_call(const char* name, std::span<const Scalar> scalars);
  void end_call(const RecordedCall& call, std::span<Tensor> results);

  /// The calls from here on are part of that call of a user's Function, or of none for -1. Returns
  /// the number that was set before.
  int set_function(int function) { return std::exchange(function_, function); }
  /// What a Function has to multiply the gradient of its `output` by: autograd has not seen the
  /// scaling of the sums inside it.
  double gradient_scale(int function, const Tensor& output) const;

 private:
  bool follows_calls() const;
  CallSite site_of(const char* name) const;
  const Adjustment* adjustment_at(const CallSite& site);
  ProbedCall::Operand operand(const Tensor& tensor) const;
  void note_call(const CallSite& site, const RecordedCall& call, std::span<const Tensor> results);
  void replace_by_total(const CallSite& site, size_t number, const Tensor& sum);

  Capture& capture_;
  std::optional<Probe> probe_;
  std::optional<BatchSums> sums_;
  std::map<CallSite, size_t> calls_made_;
  std::unordered_set<const Storage*> parameters_;
  /// Micro-batches of all sizes add to the same one.
  std::map<std::pair<CallSite, size_t>, Tensor> totals_;
  std::unordered_set<int> estimate_buffers_, scaling_functions_;
  std::vector<Scalar> scalars_;
  int function_ = -1;
  bool is_adjusting_ = false;
};

}  // namespace plait::graph
