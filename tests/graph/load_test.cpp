#include "graph/load.h"

#include <gmock/gmock.h>

#include <random>

#include "core/error.h"
#include "graph/compile.h"
#include "graph/executor.h"
#include "plan/file.h"
#include "support/sbps.h"
#include "support/workers.h"
#include "worker/interpreter.h"

namespace plait::graph {
namespace {

using plan::Fragment;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// The sums of the columns of (x + w) * w, where both are 4 x 2 and split by rows.
std::string saved_plan(Worker& worker) {
  const Tensor weight = counting(worker, {4, 2}, kRows);
  Capture capture(worker);
  const Tensor x = capture.add_input(weight.meta());
  const Tensor sums = ops::sum(ops::apply("mul", {ops::apply("add", {x, weight}), weight}), {0});
  capture.add_output(to_global(sums, Layout::broadcast(worker.world())));
  capture.stop();
  const Named names[] = {{"w", weight}};
  return plan::to_bytes(*bind_trace(capture, compile(worker, capture.tape(), {}), names).plan);
}

/// Gives the operand a form of its own, to change.
plan::Form& own_form(plan::Operand& operand) {
  const auto form = std::make_shared<plan::Form>(*operand.form);
  operand.form = form;
  return *form;
}

void set_axis(plan::Step& step, int axis) {
  step.setup = std::make_shared<KernelSetup>(KernelSetup{.axes = {axis}});
}

Tensor run(Worker& worker, const plan::Plan& plan) {
  const Tensor x = counting(worker, {4, 2}, kRows);
  Executor executor(worker, load(worker, plan, {.values = {{"w", to_local(x).dense_copy()}}}));
  return executor.run({x}).at(0);
}

TEST(Load, APlanRunsFromItsBytesAndItsWeights) {
  run_workers(3, [](Worker& worker) {
    const Tensor sums = run(worker, plan::from_bytes(saved_plan(worker)));
    EXPECT_THAT(values_of(sums), ElementsAre(2 * (4 + 16 + 36), 2 * (1 + 9 + 25 + 49)));
  });
}

TEST(Load, AStepThatItsOpWouldNotMakeIsRefused) {
  run_workers(2, [](Worker& worker) {
    const plan::Plan sound = plan::from_bytes(saved_plan(worker));
    const auto refused = [&](const char* why, void (*spoil)(Fragment&)) {
      plan::Plan plan = sound;
      spoil(plan.fragment);
      EXPECT_THAT([&] { run(worker, plan::from_bytes(plan::to_bytes(plan))); },
                  ThrowsMessage<ValueError>(HasSubstr(why)));
    };
    refused("no op named", [](Fragment& f) { f.steps[0].op = "launch"; });
    refused("no kernel", [](Fragment& f) { f.steps[0].op = "empty"; });
    refused("expected 2 tensors", [](Fragment& f) { f.steps[0].reads.pop_back(); });
    refused("count of results",
            [](Fragment& f) { f.steps[0].writes.push_back(f.steps[0].writes[0]); });
    refused("count of numbers", [](Fragment& f) { f.steps[2].scalars.emplace_back(1); });
    refused("nothing gives",
            [](Fragment& f) { f.steps[0].scalars.push_back(Scalar().in_slot(0)); });
    refused("has no axis", [](Fragment& f) { set_axis(f.steps[2], 2); });
    refused("not what the op gives", [](Fragment& f) { set_axis(f.steps[2], 1); });
    refused("this rank's region", [](Fragment& f) {
      own_form(f.steps[0].reads[0]).view.shape = {1, 2};
    });
    refused("no memory", [](Fragment& f) { f.steps[0].reads[0].buffer = plan::kNoBuffer; });
    refused("repeats", [](Fragment& f) { own_form(f.steps[0].writes[0]).view.strides = {0, 1}; });
    refused("overlap", [](Fragment& f) { own_form(f.steps[1].reads[0]).view.strides = {1, 2}; });
    refused("may not", [](Fragment& f) { f.steps[0].writes[0] = f.steps[0].reads[0]; });
    refused("dtype", [](Fragment& f) {
      Meta& meta = own_form(f.steps[0].reads[0]).meta;
      meta = Meta(meta.shape(), DType::kInt8, meta.layout());
    });
    refused("a transfer has moves", [](Fragment& f) { f.steps.back().moves.clear(); });
    refused("does not fit", [](Fragment& f) { f.buffers[f.outputs[0]].nbytes *= 2; });
    plan::Plan plan = sound;
    own_form(plan.variables.at(0).place).view.shape = {1, 2};
    EXPECT_THAT([&] { run(worker, plan::from_bytes(plan::to_bytes(plan))); },
                ThrowsMessage<ValueError>(HasSubstr("a variable does not fit")));
  });
}

TEST(Load, AStepIsCheckedThoughAnEarlierOneIsLikeIt) {
  run_workers(1, [](Worker& worker) {
    Capture capture(worker);
    const Tensor x = capture.add_input(Meta({2, 2}, DType::kFloat32));
    capture.add_output(ops::matmul(ops::matmul(x, x), x));
    capture.stop();
    const plan::Plan sound = *bind_trace(capture, compile(worker, capture.tape(), {}), {}).plan;
    const auto refused = [&](const char* why, void (*spoil)(plan::Step&)) {
      plan::Plan plan = sound;
      spoil(plan.fragment.steps.at(1));
      EXPECT_THAT([&] { load(worker, plan::from_bytes(plan::to_bytes(plan)), {}); },
                  ThrowsMessage<ValueError>(HasSubstr(why)));
    };
    refused("overlap", [](plan::Step& step) { step.reads[1] = step.writes[0]; });
    refused("no memory", [](plan::Step& step) { step.reads[1].buffer = plan::kNoBuffer; });
    refused("count of numbers", [](plan::Step& step) { step.scalars.emplace_back(1); });
  });
}

TEST(Load, LinesThatWouldEachCopyALongNameAreRefused) {
  const std::string name(1 << 20, 'x');
  std::vector<Site> lines;
  plan::Plan plan;
  lines.reserve(65);
  for (int line = 0; line < 65; ++line) {
    const Site& site = lines.emplace_back(Site{name, line, ""});
    plan.fragment.buffers.push_back({.site = &site, .meta = Meta({0}, DType::kBool)});
  }
  EXPECT_THAT([&] { plan::from_bytes(plan::to_bytes(plan)); },
              ThrowsMessage<ValueError>(HasSubstr("its lines' names")));
}

TEST(Load, DamageBehindAGoodChecksumIsRefusedOrHarmless) {
  run_workers(1, [](Worker& worker) {
    const std::string sound = saved_plan(worker).substr(plan::header_for("").size());
    std::mt19937 dice(0);
    int accepted = 0, refused = 0;
    for (int round = 0; round < 5000; ++round) {
      std::string message = sound;
      for (int i = 0; i <= round % 3; ++i) message[dice() % message.size()] = dice() % 9;
      try {
        run(worker, plan::from_bytes(plan::header_for(message) + message));
        ++accepted;
      } catch (const Error&) {
        ++refused;
      }
    }
    EXPECT_GT(accepted, 100);
    EXPECT_GT(refused, 100);
  });
}

}  // namespace
}  // namespace plait::graph
