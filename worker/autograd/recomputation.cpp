#include "worker/autograd/recomputation.h"

#include "core/error.h"
#include "worker/autograd/autograd.h"
#include "worker/tensor/views.h"

namespace plait {
namespace {

constexpr std::string_view kName = "checkpoint";
/// No tensor has this version.
constexpr uint64_t kModified = ~uint64_t{0};

thread_local constinit FunctionRun* innermost = nullptr;

[[noreturn]] void fail_to_repeat(std::string_view difference) {
  fail(
      "checkpoint: the function did other work when it ran again for the backward pass: {}. It "
      "must take the same path both times, so change its modes and settings only after backward",
      difference);
}

}  // namespace

SavedTensor::SavedTensor(Tensor value, std::string_view user) {
  const uint64_t version = value.version();
  own_ = {std::move(value), version, user};
  if (FunctionRun* run = FunctionRun::current()) run->save(*this);
}

const Tensor& SavedTensor::get() const {
  const Slot& slot = shared_ ? *shared_ : own_;
  if (!slot.value) {
    fail("checkpoint: what {} saved can be read only in the backward pass", slot.user);
  }
  if (slot.value.version() != slot.version) {
    fail(
        "backward: a tensor of shape {} that {} saved for its gradient has been modified by an "
        "inplace operation; use the form that returns a new tensor, or clone() it first",
        slot.value.shape(), slot.user);
  }
  return slot.value;
}

FunctionRun::FunctionRun(Recomputation& call, Snapshot& written, bool is_second)
    : call_(call),
      written_(written),
      is_second_(is_second),
      outer_(is_second ? nullptr : innermost),
      innermost_(innermost, this) {}

FunctionRun* FunctionRun::current() {
  return innermost != nullptr && this_thread.recorder == nullptr ? innermost : nullptr;
}

std::shared_ptr<Recomputation> FunctionRun::owner_of_nodes() const {
  return is_second_ ? nullptr : call_.shared_from_this();
}

void FunctionRun::note_allocation(const Storage* storage) {
  for (FunctionRun* run = this; run != nullptr; run = run->outer_) run->allocated_.insert(storage);
}

void FunctionRun::note_read(const Tensor& tensor) {
  const std::shared_ptr<Storage>& storage = tensor->storage;
  for (FunctionRun* run = this; run != nullptr && !run->is_second_; run = run->outer_) {
    if (run->allocated_.contains(storage.get())) return;
    run->call_.reads_.try_emplace(storage.get(),
                                  Recomputation::Read{storage, storage->version, tensor.meta()});
  }
}

void FunctionRun::note_write(const Tensor& tensor) {
  for (FunctionRun* run = this; run != nullptr; run = run->outer_) {
    if (run->allocated_.contains(tensor->storage.get())) return;
    run->written_.add(tensor);
  }
}

kernels::Draw FunctionRun::draw(const std::function<kernels::Draw()>& fresh) {
  std::vector<kernels::Draw>& draws = call_.draws_;
  if (!is_second_) return draws.emplace_back(outer_ != nullptr ? outer_->draw(fresh) : fresh());
  if (draws_ == draws.size()) fail_to_repeat("it drew more random tensors");
  return draws[draws_++];
}

void FunctionRun::save(SavedTensor& saved) {
  const Meta meta = saved.own_.value.meta();
  if (!is_second_) {
    // The value stays until the run ends, since the function may take gradients itself.
    saved.shared_ = std::make_shared<SavedTensor::Slot>(std::exchange(saved.own_, {}));
    call_.saves_.push_back({saved.shared_, meta});
    return;
  }
  if (saves_ == call_.saves_.size()) fail_to_repeat("it saved more tensors");
  const Recomputation::Save& first = call_.saves_[saves_++];
  const auto slot = first.slot.lock();
  if (!slot) return;
  if (first.meta != meta || slot->user != saved.own_.user) {
    fail_to_repeat(text("{} saved a {}, where {} had saved a {}", saved.own_.user, meta, slot->user,
                        first.meta));
  }
  *slot = saved.own_;
}

void Recomputation::run_first(std::span<const Tensor> inputs,
                              const std::function<void()>& function) {
  std::vector<std::pair<Tensor, TensorId>> before;
  for (const Tensor& input : inputs) {
    sync_view(input);
    before.emplace_back(input.alias(), input.id());
    inputs_.push_back({{}, input.requires_grad(), !input->edge.node});
  }
  if (const FunctionRun* run = FunctionRun::current()) outer_ = run->owner_of_nodes();
  {
    FunctionRun run(*this, written_, false);
    function();
  }
  for (size_t i = 0; i < before.size(); ++i) {
    auto& [value, id] = before[i];
    reads_.erase(value->storage.get());
    if (Tensor earlier = written_.earlier_value(value)) {
      earlier->creation_id = id;
      value = std::move(earlier);
    }
    inputs_[i].value = SavedTensor(value, kName);
  }
  std::erase_if(reads_, [&](const auto& read) { return written_.covers(read.first); });
  has_finished_ = true;
  empty();
}

std::shared_ptr<void> Recomputation::hold() {
  if (auto lease = lease_.lock()) return lease;
  const auto end = [self = shared_from_this(),
                    outer = outer_ ? outer_->hold() : nullptr](void*) mutable {
    // The deleter itself lasts as long as `lease_` does.
    std::exchange(self, nullptr)->empty();
    outer.reset();
  };
  std::shared_ptr<void> lease(this, end);
  lease_ = lease;
  return lease;
}

void Recomputation::empty() {
  if (!has_finished_) return;
  is_filled_ = false;
  for (const Save& save : saves_) {
    if (const auto slot = save.slot.lock()) slot->value = {};
  }
}

std::vector<Tensor> Recomputation::stand_ins() const {
  std::vector<Tensor> tensors;
  for (const Input& input : inputs_) {
    Tensor& tensor = tensors.emplace_back(input.value.get().alias());
    tensor->requires_grad = input.requires_grad;
    if (input.is_leaf) continue;
    // The function may write to it, which it could not to a leaf.
    const Edge edge = gradient_edge(tensor);
    tensor = tensor.alias();
    set_edge(tensor, edge);
  }
  return tensors;
}

void Recomputation::check_reads() const {
  for (const auto& [key, read] : reads_) {
    const auto storage = read.storage.lock();
    if (!storage || storage->version == read.version) continue;
    fail(
        "checkpoint: a tensor of shape {} that the function read has been modified by an inplace "
        "operation, so it cannot run again for the backward pass; change the tensor after "
        "backward, or give the function a clone()",
        read.meta.shape());
  }
}

void Recomputation::fill() {
  if (is_filled_) return;
  if (outer_) outer_->fill();
  check_reads();
  const std::vector<Tensor> inputs = stand_ins();
  Snapshot present(worker_, true);
  present.add_all_of(written_);
  written_.restore();
  try {
    run_second(inputs, present);
  } catch (...) {
    present.restore();
    throw;
  }
  present.restore();
  is_filled_ = true;
}

void Recomputation::run_second(const std::vector<Tensor>& inputs, Snapshot& present) {
  const Scoped grad_mode(this_thread.grad_enabled, true);
  const Scoped autocast(this_thread.autocast, autocast_);
  const Scoped own_lines(this_thread.known_site, nullptr);
  FunctionRun run(*this, present, true);
  again_(inputs);
  if (run.saves_ != saves_.size()) fail_to_repeat("it saved fewer tensors");
  if (run.draws_ != draws_.size()) fail_to_repeat("it drew fewer random tensors");
  // What lies on memory that is about to be put back needs memory of its own.
  for (const Save& save : saves_) {
    const auto slot = save.slot.lock();
    if (!slot || !present.covers(slot->value->storage.get())) continue;
    const bool is_intact = slot->value.version() == slot->version;
    slot->value = slot->value.dense_copy();
    slot->version = is_intact ? slot->value.version() : kModified;
  }
}

}  // namespace plait
