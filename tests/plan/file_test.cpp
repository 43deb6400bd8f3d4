#include "plan/file.h"

#include <gmock/gmock.h>

#include <set>

#include "core/error.h"

namespace plait::plan {
namespace {

using testing::ElementsAre;

OperandTypePtr dense(int64_t size) {
  return std::make_shared<OperandType>(View::dense(nullptr, DType::kFloat32, {size}),
                                       Meta({size}, DType::kFloat32));
}

Step scaling(const OperandTypePtr& type, int from, int to, double factor) {
  return {.op = "scale",
          .reads = {{from, 8 * from, type}},
          .writes = {{to, 8 * to, type}},
          .scalars = {factor}};
}

std::vector<Step> stored_and_read(std::vector<Step> steps) {
  const Buffer buffer{.role = Role::kVariable,
                      .meta = Meta({16}, DType::kFloat32),
                      .nbytes = 64,
                      .end = static_cast<int>(steps.size())};
  const Plan plan{.fragment = {.buffers = std::vector(4, buffer), .steps = std::move(steps)}};
  return from_bytes(to_bytes(plan)).fragment.steps;
}

/// The steps of one stored call share their setup.
size_t count_calls(const std::vector<Step>& steps) {
  std::set<const KernelSetup*> setups;
  for (const Step& step : steps) setups.insert(step.setup.get());
  return setups.size();
}

TEST(File, ThoseOfOneCallKeepTheirOwnMemoryAndNumbers) {
  const OperandTypePtr small = dense(2), large = dense(3);
  std::vector<Step> list{scaling(small, 0, 1, 0.5), scaling(large, 1, 2, 1.5),
                         scaling(small, 2, 3, 2.5)};
  list[2].micro_batch = 1;
  const std::vector<Step> table = stored_and_read(list);
  EXPECT_EQ(count_calls(table), 2);
  std::vector<std::string> lines;
  for (const Step& step : table) {
    const Operand &read = step.reads[0], &written = step.writes[0];
    lines.push_back(text("call {}, batch {}: {}+{} -> {}+{} {} by {}",
                         step.setup == table[0].setup ? 0 : 1, step.micro_batch, read.buffer,
                         read.offset, written.buffer, written.offset, written.view().shape,
                         step.scalars[0].as_double()));
  }
  EXPECT_THAT(lines, ElementsAre("call 0, batch 0: 0+0 -> 1+8 (2,) by 0.5",
                                 "call 1, batch 0: 1+8 -> 2+16 (3,) by 1.5",
                                 "call 0, batch 1: 2+16 -> 3+24 (2,) by 2.5"));
}

TEST(File, AnyOtherDifferenceMakesAnotherCall) {
  const Step step = scaling(dense(2), 0, 1, 0.5);
  static const Site kLine{"model.py", 1, ""};
  const std::vector<void (*)(Step&)> changes{
      [](Step& x) { x.kind = Step::Kind::kZero; },
      [](Step& x) { x.reduction = Reduction::kMax; },
      [](Step& x) { x.phase = Phase::kBackward; },
      [](Step& x) { x.op = "shift"; },
      [](Step& x) { x.site = &kLine; },
      [](Step& x) { x.setup = std::make_shared<KernelSetup>(KernelSetup{.axes = {0}}); },
      [](Step& x) {
        x.moves.push_back({x.reads[0].meta(), x.reads[0].meta().layout()});
      },
      [](Step& x) { x.scalars.clear(); },
      [](Step& x) { x.writes[0].type = dense(3); },
      [](Step& x) {
        x.writes.push_back(x.reads[0]);
        x.reads.clear();
      }};
  for (const auto change : changes) {
    Step other = step;
    change(other);
    EXPECT_EQ(count_calls(stored_and_read({step, other, step})), 2);
  }
}

}  // namespace
}  // namespace plait::plan
