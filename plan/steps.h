#pragma once

// The steps of a fragment. Layers and micro-batches repeat a few calls, so a call is stored,
// checked and prepared once, and a step is a row that says where the call's operands lie.

#include <span>

#include "plan/step.h"

namespace plait::plan {

/// All of a step but its memory and its numbers.
struct Call : Action {
  std::vector<FormPtr> reads, writes;
  size_t scalar_count = 0;
};

struct Place {
  int buffer = kNoBuffer;
  int64_t offset = 0;
};

/// An Operand that borrows its form.
struct Access : Place {
  const Form* form = nullptr;

  const View& view() const { return form->view; }
  const Meta& meta() const { return form->meta; }
};

/// Goes through a table whose `operator[]` puts its items together. It must not outlive that.
template <class Table, class Item>
struct Cursor {
  using value_type = Item;
  using difference_type = std::ptrdiff_t;

  Item operator*() const { return (*table)[index]; }
  Cursor& operator++() {
    ++index;
    return *this;
  }
  Cursor operator++(int) { return {table, index++}; }
  bool operator==(const Cursor&) const = default;

  const Table* table = nullptr;
  size_t index = 0;
};

/// The reads or the writes of one step.
class Accesses {
 public:
  Accesses(std::span<const FormPtr> forms, const Place* places) : forms_(forms), places_(places) {}

  size_t size() const { return forms_.size(); }
  Access operator[](size_t index) const { return {places_[index], forms_[index].get()}; }
  Cursor<Accesses, Access> begin() const { return {this, 0}; }
  Cursor<Accesses, Access> end() const { return {this, size()}; }

 private:
  std::span<const FormPtr> forms_;
  const Place* places_;
};

/// Valid until its table grows or goes.
struct StepView {
  const Call& call;
  /// Of the call, among the table's.
  int call_index;
  int micro_batch;
  Accesses reads, writes;
  std::span<const Scalar> scalars;
};

class Steps {
 public:
  /// What is left to fill in of a new step. Its reads come before its writes.
  struct Blanks {
    std::span<Place> places;
    std::span<Scalar> scalars;
  };

  Steps() = default;
  /// Steps share a call if they share its setup and its forms, and are otherwise equal.
  explicit Steps(std::span<const Step* const> steps);

  void reserve(size_t steps, size_t places, size_t scalars);
  /// Returns its index. Some step must then make it: the checks and the reports rely on that.
  int add_call(Call call);
  Blanks add_step(int call, int micro_batch);

  size_t size() const { return rows_.size(); }
  StepView operator[](size_t index) const {
    const Row& row = rows_[index];
    const Call& call = calls_[row.call];
    const Place* places = places_.data() + row.first_place;
    return {call,
            row.call,
            row.micro_batch,
            {call.reads, places},
            {call.writes, places + call.reads.size()},
            {scalars_.data() + row.first_scalar, call.scalar_count}};
  }
  Cursor<Steps, StepView> begin() const { return {this, 0}; }
  Cursor<Steps, StepView> end() const { return {this, size()}; }

  std::span<const Call> calls() const { return calls_; }
  /// The counts of its operands and numbers must stay as they are.
  Call& call(int index) { return calls_[index]; }
  /// Counts through a step's reads and then its writes. A ValueError if there is no such operand.
  Place& place_at(size_t step, size_t operand);

 private:
  struct Row {
    int call, micro_batch;
    size_t first_place, first_scalar;
  };

  std::vector<Call> calls_;
  std::vector<Row> rows_;
  std::vector<Place> places_;
  std::vector<Scalar> scalars_;
};

}  // namespace plait::plan
