#include "plan/steps.h"

#include <bit>

#include "core/error.h"

namespace plait::plan {
namespace {

Digest key_of(const Step& step) {
  const auto address = [](const void* pointer) { return std::bit_cast<uintptr_t>(pointer); };
  Digest key = mix(address(step.op), address(step.site), address(step.setup.get()));
  for (const auto* operands : {&step.reads, &step.writes}) {
    for (const Operand& operand : *operands) key = 31 * key + address(operand.form.get());
  }
  return key;
}

bool makes(const Step& step, const Call& call) {
  return static_cast<const Action&>(step) == call && step.scalars.size() == call.scalar_count &&
         std::ranges::equal(step.reads, call.reads, {}, &Operand::form) &&
         std::ranges::equal(step.writes, call.writes, {}, &Operand::form);
}

std::vector<FormPtr> forms_of(const std::vector<Operand>& operands) {
  std::vector<FormPtr> forms;
  forms.reserve(operands.size());
  for (const Operand& operand : operands) forms.push_back(operand.form);
  return forms;
}

}  // namespace

Steps::Steps(std::span<const Step* const> steps) {
  size_t places = 0, scalars = 0;
  for (const Step* step : steps) {
    places += step->reads.size() + step->writes.size();
    scalars += step->scalars.size();
  }
  reserve(steps.size(), places, scalars);
  std::unordered_multimap<Digest, int> known;
  const auto call_of = [&](const Step& step) {
    const Digest key = key_of(step);
    for (auto [found, end] = known.equal_range(key); found != end; ++found) {
      if (makes(step, calls_[found->second])) return found->second;
    }
    const Call call{step, forms_of(step.reads), forms_of(step.writes), step.scalars.size()};
    return known.emplace(key, add_call(call))->second;
  };
  for (const Step* step : steps) {
    const Blanks blanks = add_step(call_of(*step), step->micro_batch);
    auto place = blanks.places.begin();
    for (const auto* operands : {&step->reads, &step->writes}) {
      for (const Operand& operand : *operands) *place++ = {operand.buffer, operand.offset};
    }
    std::ranges::copy(step->scalars, blanks.scalars.begin());
  }
}

void Steps::reserve(size_t steps, size_t places, size_t scalars) {
  rows_.reserve(steps);
  places_.reserve(places);
  scalars_.reserve(scalars);
}

int Steps::add_call(Call call) {
  calls_.push_back(std::move(call));
  return static_cast<int>(calls_.size()) - 1;
}

Steps::Blanks Steps::add_step(int call, int micro_batch) {
  const Row& row = rows_.emplace_back(Row{call, micro_batch, places_.size(), scalars_.size()});
  const Call& made = calls_[call];
  places_.resize(row.first_place + made.reads.size() + made.writes.size());
  scalars_.resize(row.first_scalar + made.scalar_count);
  return {std::span(places_).subspan(row.first_place),
          std::span(scalars_).subspan(row.first_scalar)};
}

Place& Steps::place_at(size_t step, size_t operand) {
  if (step >= size() || operand >= (*this)[step].reads.size() + (*this)[step].writes.size()) {
    fail<ValueError>("the plan has no operand {} of step {}", operand, step);
  }
  return places_[rows_[step].first_place + operand];
}

}  // namespace plait::plan
