#include "worker/dispatch/decorators.h"

#include <bit>

#include "core/error.h"
#include "worker/comm/consistency.h"
#include "worker/worker.h"

namespace plait {
namespace {

bool is_public(const std::string& name) { return !name.empty() && name[0] != '_'; }

}  // namespace

TensorId derive_id(const LogicalOp& op) {
  TensorId id = op.seed;
  for (const Tensor& input : op.inputs) id = mix(id, input.id());
  for (Scalar scalar : op.scalars) {
    id.value = mix(id.value, std::bit_cast<uint64_t>(scalar.as_double()), scalar.as_int());
  }
  return id;
}

void check_may_box(const char* op, const Meta& source, const Layout& target) {
  if (this_thread.depth <= 1) return;
  fail<RecursiveBoxingError>(
      "{} was called inside {}, and would have to box a {} to {}; an op may not box inside "
      "another, so convert the tensor before the call or pass it as an input",
      op, this_thread.outermost_op, source, target);
}

MetaCheck::MetaCheck(const LogicalOp& op) : op_(op) {
  for (size_t i = 0; i < std::min(inputs_.size(), op.inputs.size()); ++i) {
    inputs_[i] = op.inputs[i].id();
  }
}

void MetaCheck::finish(std::span<const Tensor> results) const {
  Worker& worker = op_.worker;
  if (worker.config().world_size == 1 || this_thread.recorder != nullptr) return;
  OpRecord record{.op = op_.name, .site = worker.site(), .inputs = inputs_};
  if (this_thread.acting_for != nullptr) {
    record.op = this_thread.acting_for;
  } else if (op_.inputs.empty() && record.site != nullptr && is_public(record.site->call)) {
    // Every constructor starts from `empty`, but the user knows it as ones() or randn().
    record.op = record.site->call.c_str();
  }
  record.scalar_count = static_cast<int>(std::min(op_.scalars.size(), record.scalars.size()));
  std::copy_n(op_.scalars.begin(), record.scalar_count, record.scalars.begin());
  for (const Tensor& result : results) {
    record.meta = result.meta();
    record.id = result.id();
    record.is_written = result.history().writes > 0;
    worker.job_client().record(record);
    if (worker.config().debug) check_op_result(op_.name, result);
  }
}

}  // namespace plait
