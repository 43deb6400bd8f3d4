#pragma once

#include <gtest/gtest.h>

#include "ops/functions.h"
#include "ops/registry.h"
#include "support/job.h"
#include "worker/layout/redistribute.h"

namespace plait {

/// Runs `body` on each rank of a job of threads, which must end well.
inline void run_workers(int count, const std::function<void(Worker&)>& body,
                        const WorkerOptions& options = {}) {
  const auto job_result =
      run_job_clients(count, TransportKind::kSharedMemory, [&](const JobConfig& job) {
        Worker worker(job, ops::basics(), options);
        body(worker);
        worker.synchronize();
      });
  EXPECT_EQ(job_result.value_or(JobResult{}).report, "");
}

/// 0, 1, 2, ... in float64, over all ranks.
inline Tensor counting(Worker& worker, const Dims& shape, Sbp sbp) {
  const Tensor flat = ops::empty(
      worker, Meta({shape.product()}, DType::kFloat64, Layout::broadcast(worker.world())));
  ops::arange(flat, 0, 1);
  return to_global(ops::reshape(flat, shape), Layout(worker.world(), {sbp}), {.copy = true});
}

inline std::vector<double> values_of(const Tensor& tensor) {
  const Tensor whole = whole_value(tensor).dense_copy();
  tensor.worker().synchronize();
  return {whole.view().as<double>(), whole.view().as<double>() + whole.view().numel()};
}

}  // namespace plait
