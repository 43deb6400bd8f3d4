#include "support/steps.h"

#include <gmock/gmock.h>

#include "core/error.h"

namespace plait::plan {
namespace {

using testing::ElementsAre;

FormPtr dense(int64_t size) {
  return std::make_shared<Form>(View::dense(nullptr, DType::kFloat32, {size}), Meta());
}

Step scaling(const FormPtr& form, int from, int to, double factor) {
  return {{.op = "scale"}, 0, {{from, 8 * from, form}}, {{to, 8 * to, form}}, {factor}};
}

TEST(Steps, ThoseOfOneCallKeepTheirOwnMemoryAndNumbers) {
  const FormPtr small = dense(2), large = dense(3);
  std::vector<Step> list{scaling(small, 0, 1, 0.5), scaling(large, 1, 2, 1.5),
                         scaling(small, 2, 3, 2.5)};
  list[2].micro_batch = 1;
  const Steps table = table_of(list);
  EXPECT_EQ(table.calls().size(), 2);
  std::vector<std::string> lines;
  for (const StepView step : table) {
    const Access read = step.reads[0], written = step.writes[0];
    lines.push_back(text("call {}, batch {}: {}+{} -> {}+{} {} by {}", step.call_index,
                         step.micro_batch, read.buffer, read.offset, written.buffer, written.offset,
                         written.view().shape, step.scalars[0].as_double()));
  }
  EXPECT_THAT(lines, ElementsAre("call 0, batch 0: 0+0 -> 1+8 (2,) by 0.5",
                                 "call 1, batch 0: 1+8 -> 2+16 (3,) by 1.5",
                                 "call 0, batch 1: 2+16 -> 3+24 (2,) by 2.5"));
}

TEST(Steps, AnyOtherDifferenceMakesAnotherCall) {
  const Step step = scaling(dense(2), 0, 1, 0.5);
  static const Site kLine{"model.py", 1, ""};
  const std::vector<void (*)(Step&)> changes{
      [](Step& x) { x.kind = Step::Kind::kZero; },
      [](Step& x) { x.reduction = Reduction::kMax; },
      [](Step& x) { x.phase = Phase::kBackward; },
      [](Step& x) { x.op = "shift"; },
      [](Step& x) { x.site = &kLine; },
      [](Step& x) { x.setup = std::make_shared<KernelSetup>(); },
      [](Step& x) { x.moves.emplace_back(); },
      [](Step& x) { x.scalars.clear(); },
      [](Step& x) { x.writes[0].form = dense(3); },
      [](Step& x) {
        x.writes.push_back(x.reads[0]);
        x.reads.clear();
      }};
  for (const auto change : changes) {
    Step other = step;
    change(other);
    EXPECT_EQ(table_of({step, other, step}).calls().size(), 2);
  }
}

TEST(Steps, AnOperandThatIsNotThereIsRefused) {
  Steps table = table_of({scaling(dense(2), 0, 1, 0.5), scaling(dense(2), 1, 2, 0.5)});
  EXPECT_EQ(table.place_at(1, 1).buffer, 2);
  EXPECT_THROW(table.place_at(0, 2), ValueError);
  EXPECT_THROW(table.place_at(2, 0), ValueError);
}

}  // namespace
}  // namespace plait::plan
