#include "plan/scalars.h"

#include <gmock/gmock.h>

#include "core/error.h"
#include "plan/file.h"

namespace plait::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

/// Its number is lr / (step + 1), where lr must be above 0.25, and an update counts the step.
Plan decaying() {
  using enum Operation;
  return {
      .numbers = 1,
      .scalars = {.inputs = {{Source::kSetting, 0, 0, "lr"}, {Source::kState, 0, 3, "step", -1, 0}},
                  .expressions = {{kInput, 0},
                                  {kInput, 1},
                                  {.constant = 1},
                                  {kAdd, 1, 2},
                                  {kTrueDiv, 0, 3},
                                  {.constant = 0.25},
                                  {kGt, 0, 5}},
                  .numbers = {4},
                  .conditions = {{6, true}},
                  .counts = {{0, 3, "step", 3}}},
      .updates = {{{0}, {}}}};
}

TEST(Scalars, StoredExpressionsGiveNumbersCountsAndConditions) {
  const Scalars scalars = from_bytes(to_bytes(decaying())).scalars;
  const auto given = [&](Number rate, Number step) { return evaluate(scalars, {{rate, step}}); };
  const std::vector<Number> values = given(0.5, 3);
  EXPECT_EQ(values[scalars.numbers.at(0)].value().as_double(), 0.125);
  EXPECT_FALSE(values[scalars.counts.at(0).next].value().is_floating());
  EXPECT_THAT(unmet(scalars, values), IsEmpty());
  EXPECT_THAT(unmet(scalars, given(0.25, 3)), ElementsAre(6));
  EXPECT_THAT(unmet(scalars, given(0.5, -1)), ElementsAre(4));
  EXPECT_THAT(unmet(scalars, given(0.5, {})), ElementsAre(4, 3));
  EXPECT_THAT(inputs_of(scalars, 4), ElementsAre(0, 1));
  EXPECT_THAT(inputs_of(scalars, 3), ElementsAre(1));
}

TEST(Scalars, AnIndexThatLeadsNowhereIsRefused) {
  const std::vector<void (*)(Plan&)> faults{
      [](Plan& x) { x.scalars.expressions[0].first = 2; },
      [](Plan& x) { x.scalars.expressions[3].first = 3; },
      [](Plan& x) { x.scalars.expressions[3].second = -1; },
      [](Plan& x) { x.scalars.expressions[3].operation = Operation{99}; },
      [](Plan& x) { x.scalars.inputs[0].source = Source{99}; },
      [](Plan& x) { x.scalars.inputs[0].index = -1; },
      [](Plan& x) { x.scalars.numbers[0] = 7; },
      [](Plan& x) { x.scalars.conditions[0].expression = 7; },
      [](Plan& x) { x.scalars.counts[0].next = 7; },
      [](Plan& x) { x.scalars.counts[0].parameter = -1; },
      [](Plan& x) { x.updates[0].norm = 0; },
      [](Plan& x) { x.norms = 1; }};
  for (const auto spoil : faults) {
    Plan plan = decaying();
    spoil(plan);
    EXPECT_THAT([&] { from_bytes(to_bytes(plan)); },
                ThrowsMessage<ValueError>(HasSubstr("invalid plan")));
  }
}

}  // namespace
}  // namespace plait::plan
