#include "worker/dispatch/decorators.h"

#include <gmock/gmock.h>

#include "support/sbps.h"
#include "support/workers.h"
#include "worker/comm/consistency.h"

namespace plait {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// An op whose implementation is `body`.
template <class Body>
Tensor outer_op(const Tensor& input, Body body) {
  const LogicalOp op{input.worker(), "outer", {digest_of("outer"), 0}, {&input, 1}};
  return with_decorators(op, [&](TensorId id) -> Tensors {
    const Tensor result = body();
    result->creation_id = id;
    return {result};
  })[0];
}

TEST(Decorators, OnlyTheOutermostCallGivesAnId) {
  run_workers(2, [](Worker& worker) {
    const Tensor x = counting(worker, {4, 2}, kRows);
    const Tensor result = outer_op(x, [&] {
      // Ranks may do different things inside; none of it shows in the id.
      Tensor inner = worker.rank() == 0 ? x + x : x * 2;
      EXPECT_EQ(inner.id(), TensorId{});
      return inner;
    });
    EXPECT_NE(result.id(), TensorId{});
    EXPECT_NE((x + x).id(), TensorId{});
    check_meta_consistency(result);
  });
}

TEST(Decorators, ANestedCallMayNotBox) {
  run_workers(2, [](Worker& worker) {
    const Tensor rows = counting(worker, {2, 2}, kRows),
                 columns = counting(worker, {2, 2}, kColumns);
    EXPECT_THAT([&] { outer_op(rows, [&] { return rows + columns; }); },
                ThrowsMessage<RecursiveBoxingError>(AllOf(HasSubstr("add"), HasSubstr("outer"))));
    EXPECT_THROW(outer_op(rows, [&] { return to_global(rows, columns.layout()); }),
                 RecursiveBoxingError);
    EXPECT_THAT(values_of(rows + columns), ElementsAre(0, 2, 4, 6));
  });
}

TEST(Decorators, AnExceptionUnwindsTheDepth) {
  run_workers(2, [](Worker& worker) {
    const Tensor x = counting(worker, {2, 3}, kRows);
    const TensorId expected = (-x).id();
    const auto fails_two_deep = [&] { return outer_op(x, [&] { return ops::matmul(x, x); }); };
    EXPECT_THROW(outer_op(x, fails_two_deep), Error);
    EXPECT_EQ(this_thread.depth, 0);
    EXPECT_EQ((-x).id(), expected);
  });
}

TEST(Agreement, AFailedCheckRaisesOnAllRanksAndLeavesTheJobUsable) {
  run_workers(3, [](Worker& worker) {
    const Tensor x = counting(worker, {3}, kRows);
    EXPECT_THAT(
        [&] { check_meta_consistency(x * (worker.rank() == 1 ? 2 : 3)); },
        ThrowsMessage<ConsistencyError>(AllOf(HasSubstr("scalars"), HasSubstr("ranks 0, 2"))));
    EXPECT_THAT(values_of(x), ElementsAre(0, 1, 2));
  });
}

}  // namespace
}  // namespace plait
