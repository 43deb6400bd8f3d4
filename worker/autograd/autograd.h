#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/site.h"
#include "worker/tensor/tensor.h"

namespace plait {

class Recomputation;
struct Op;

struct HookOptions {
  /// The object of the embedding language that the hook owns, for that language's collector.
  void* python_object = nullptr;
  /// It also runs after the ordinary hooks that are added later.
  bool runs_last = false;
};

/// Callbacks that run in the order they were added, and that can be removed.
template <class Signature>
class Hooks {
 public:
  using ByKey = std::map<int64_t, std::function<Signature>>;

  /// Returns the function that removes the hook; it may outlive this object.
  std::function<void()> add(std::function<Signature> hook, const HookOptions& options = {}) {
    if (!table_) table_ = std::make_shared<Table>();
    const int64_t key = ++table_->changes + (options.runs_last ? int64_t{1} << 62 : 0);
    table_->hooks.emplace(key, std::move(hook));
    if (options.python_object != nullptr)
      table_->python_objects.emplace(key, options.python_object);
    return [watched = std::weak_ptr(table_), key] {
      const auto table = watched.lock();
      if (!table || !table->hooks.contains(key)) return;
      ++table->changes;
      table->python_objects.erase(key);
      table->hooks.erase(key);
    };
  }
  /// A copy, since a hook may remove itself.
  ByKey snapshot() const { return table_ ? table_->hooks : ByKey(); }
  /// Grows whenever a hook is added or removed.
  uint64_t changes() const { return table_ ? table_->changes : 0; }
  bool has_python_objects() const { return table_ && !table_->python_objects.empty(); }
  template <class Visit>
  void for_each_python_object(const Visit& visit) const {
    if (!table_) return;
    for (const auto& [key, object] : table_->python_objects) visit(object);
  }

 private:
  struct Table {
    ByKey hooks;
    std::map<int64_t, void*> python_objects;
    int64_t changes = 0;
  };
  std::shared_ptr<Table> table_;
};

/// A step of the backward pass.
class Node : public std::enable_shared_from_this<Node> {
 public:
  /// In which layouts a node wants the gradients of its outputs.
  enum class Wants : uint8_t {
    kAsItArrives,
    /// A partial gradient stays so, but a broadcast one is split as the output was.
    kSplitOrPartial,
    /// As the output was. A partial gradient is reduced once, not by each op that reads it.
    kLikeOutput
  };

  Node(Worker& worker, std::string_view name, std::span<const Tensor> inputs, Wants wants);
  virtual ~Node();

  /// The gradients of the inputs from those of the outputs. A null tensor stands for zeros.
  virtual Tensors apply(Tensors grads, std::span<const uint8_t> needs) = 0;
  /// Frees what was saved.
  virtual void release() {}

  /// Makes `result` the next output.
  void add_output(const Tensor& result);

  Worker& worker;
  std::string_view name;
  Wants wants;
  /// Running nodes by falling sequence gives one order on all ranks.
  uint64_t sequence;
  const Site* site = nullptr;
  const char* scope;
  SmallVector<Edge, 3> next;
  SmallVector<Meta, 1> outputs;
  /// They see the gradient of each output, and may replace it.
  Hooks<void(int output, Tensor& grad)> hooks;
  /// Set if it was made in a checkpointed function, whose second run gives what it saved.
  std::shared_ptr<Recomputation> recomputation;
  /// The object of the embedding language that it owns, for that language's collector.
  void* python_object = nullptr;
};

/// Holds the gradient of a leaf, or of a tensor that retains it.
class GradSlot : public Node {
 public:
  explicit GradSlot(const Tensor& owner);
  Tensors apply(Tensors grads, std::span<const uint8_t> needs) override;

  std::weak_ptr<TensorState> owner;
  /// In the owner's layout.
  Tensor grad;
  /// The sum of what arrived in other layouts. It is not reduced until the gradient is read,
  /// unless the program keeps `grad`.
  Tensor pending;
  Hooks<void(const Tensor& owner)> after_accumulation;
  /// Set while it retains the gradient of a tensor that is no leaf.
  std::function<void()> stop_retaining;
  /// Set on a 16-bit leaf whose gradients are taken away as they arrive, to be added up in float32.
  bool takes_float32 = false;
};

GradSlot& grad_slot(const Tensor& tensor);
/// Null if the tensor does not require grad.
Edge gradient_edge(const Tensor& tensor);
/// Makes `tensor` the result of that edge's node.
void set_edge(const Tensor& tensor, Edge edge);
/// Lets the gradient of `result` go where that of `source` goes, if grad is enabled.
void share_gradient(const Tensor& result, const Tensor& source);

void set_requires_grad(const Tensor& tensor, bool required);
void retain_grad(const Tensor& tensor);
/// The hook may return a new gradient. Returns the function that removes it.
std::function<void()> add_grad_hook(const Tensor& tensor, std::function<Tensor(const Tensor&)> hook,
                                    const HookOptions& options = {});

bool has_grad(const Tensor& tensor);
/// Finishes the pending reductions of these tensors' gradients, in buckets.
void settle_grads(std::span<const Tensor> tensors);
/// Takes away the parts of the gradient, each in the layout that it has.
Tensors take_grad(const Tensor& tensor);
/// In the tensor's own layout, or null.
Tensor read_grad(const Tensor& tensor);
/// A gradient in another layout is copied. Given the view op `identity`, the copy is a view of it.
void set_grad(const Tensor& tensor, const Tensor& grad, const Op* identity = nullptr);
void zero_grad(const Tensor& tensor);

}  // namespace plait
