// With every kernel and transfer held back, memory that is read early or reused early shows as a
// wrong value.

#include <gmock/gmock.h>

#include "support/workers.h"
#include "worker/autograd/autograd.h"
#include "worker/autograd/backward.h"
#include "worker/comm/collectives.h"
#include "worker/layout/assemble.h"
#include "worker/thread_state.h"

namespace plait {
namespace {

using testing::Each;

const WorkerOptions kLate{.stream_delay = std::chrono::microseconds(200)};

/// The weights after some steps of training a small network.
std::vector<double> train(Worker& worker) {
  const Tensor x = counting(worker, {5, 4}, Sbp::split(0)) / 20;
  const Tensor first = counting(worker, {4, 6}, Sbp::split(1)) / 50;
  const Tensor second = counting(worker, {6, 2}, Sbp::broadcast()) / 30;
  for (const Tensor& weight : {first, second}) set_requires_grad(weight, true);
  for (int step = 0; step < 4; ++step) {
    const Tensor hidden = ops::apply("tanh", {ops::matmul(x, first)});
    const Tensor y = ops::matmul(hidden, second);
    ops::fill(ops::narrow(y, 0, 1, 2), 0.5);
    const Tensor roots[] = {ops::sum(y * y, {0, 1})}, grads[1];
    backward(roots, grads);
    const Scoped no_grad(this_thread.grad_enabled, false);
    for (const Tensor& weight : {first, second}) {
      ops::assign(weight, weight - read_grad(weight) * 0.01);
      set_grad(weight, {});
    }
  }
  return values_of(first);
}

TEST(LateStream, TrainingGivesTheOneRankResult) {
  std::vector<double> expected;
  run_workers(1, [&](Worker& worker) { expected = train(worker); });
  run_workers(
      3,
      [&](Worker& worker) {
        EXPECT_THAT(train(worker), testing::Pointwise(testing::DoubleNear(1e-12), expected));
      },
      kLate);
}

TEST(LateStream, ATensorThatIsDroppedDuringATransferIsNotReused) {
  for (const WorkerOptions& options : {WorkerOptions{}, kLate}) {
    run_workers(
        2,
        [](Worker& worker) {
          const Meta meta({20000}, DType::kFloat64);
          const Tensor kept = ops::full(worker, meta, worker.rank() + 1);
          const Event done = start_all_reduce(std::vector{kept, ops::full(worker, meta, 5)});
          const Tensor later = ops::full(worker, meta, -1);
          worker.wait(done);
          EXPECT_THAT(values_of(kept), Each(3));
          EXPECT_THAT(values_of(later), Each(-1));
        },
        options);
  }
}

TEST(LateStream, BorrowedMemoryOutlivesTheKernelsThatReadIt) {
  run_workers(
      2,
      [](Worker& worker) {
        auto memory = std::make_shared<std::vector<double>>(3, worker.rank() + 1.0);
        const View view = View::dense(memory->data(), DType::kFloat64, {3});
        const Layout parts(worker.world(), {Sbp::partial_sum()});
        const Tensor doubled =
            local_to_global(worker, Tensor::borrow(worker, view, std::move(memory)), parts) * 2;
        const std::vector<double> reuses_the_heap(3, -7);
        EXPECT_THAT(values_of(doubled), Each(6));
      },
      kLate);
}

}  // namespace
}  // namespace plait
