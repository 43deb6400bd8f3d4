#pragma once

#include <unordered_map>
#include <unordered_set>

#include "graph/tape.h"
#include "worker/recorder.h"

namespace plait::graph {

/// A tensor from before the trace, whose memory the graph uses where it lies.
struct Variable {
  int buffer;
  Tensor tensor;
};

/// A tensor from before the trace as it was then; the plan holds while it stays so.
struct Assumption {
  Assumption(const Tensor& now, plan::FormPtr form)
      : tensor(now.watch()),
        storage(now->storage.get()),
        data(now.view().data),
        form(std::move(form)) {}

  bool holds() const {
    const Tensor now = Tensor::from_watch(tensor);
    return !now ||
           (now->storage.get() == storage && now.meta() == form->meta && now.view().data == data &&
            (have_same_strides(now.view(), form->view) || now.view().numel() == 0));
  }

  std::weak_ptr<TensorState> tensor;
  const Storage* storage;
  std::byte* data;
  plan::FormPtr form;
};

struct RecordedUpdate;
/// Whether its variables still lie as they did.
bool is_current(const RecordedUpdate& update);

/// Records the work of this thread, from its construction until `stop`.
class Capture : public Recorder {
 public:
  explicit Capture(Worker& worker);
  ~Capture() override;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  /// Puts the tensors from before the trace back as they were.
  void stop();

  /// Stands for the next input of a run.
  Tensor add_input(const Meta& meta);
  /// Makes the value that `tensor` has at the end the next output of a run.
  void add_output(const Tensor& tensor);
  /// False for a tensor of the trace, which is no variable.
  bool name_variable(const Tensor& tensor, std::string_view name);
  /// Whether the memory of this tensor from before the trace is that of a variable.
  bool has_variable(const Tensor& tensor) const {
    return known_buffer(tensor->storage.get()) != plan::kNoBuffer;
  }
  /// Makes room for so many more tensors from before the trace.
  void expect_variables(size_t count);

  /// Whether the trace has used this tensor from before it.
  bool has_met(const Tensor& tensor) const { return met_.contains(tensor.operator->()); }

  /// In the prologue, `micro_batch` is the first that needs what is made.
  void set_phase(Phase phase, int micro_batch) {
    phase_ = phase;
    micro_batch_ = micro_batch;
  }
  /// Products in the forward pass run in this dtype.
  void set_narrow_dtype(DType dtype) { narrow_ = dtype; }
  /// Whether mixed precision keeps a float32 value wide that was to be cast to `dtype`.
  bool keeps_wide(DType dtype) const { return phase_ == Phase::kForward && dtype == narrow_; }
  /// Between these, what is computed is computed again for the backward pass. They nest.
  void enter_checkpoint();
  void leave_checkpoint() { --checkpoint_depth_; }

  /// Takes each gradient of `parameter` as it arrives, in `layout` if that is given. With
  /// `accumulates` it is added up over the micro-batches.
  void collect_gradient(const Tensor& parameter, const std::string& name,
                        std::optional<Layout> layout, bool accumulates);
  /// Gives the collected gradients to their parameters.
  void return_gradients();
  /// Records the forward and backward passes again for another micro-batch, which reads
  /// `replacements` for `inputs`. Returns what `results` then are.
  std::vector<Tensor> repeat(std::span<const Tensor> inputs, std::span<const Tensor> replacements,
                             std::span<const Tensor> results);

  /// Around the tracing of an update. The second is false if no other trace can use the record.
  std::shared_ptr<RecordedUpdate> begin_update(std::span<const Tensor> gradients);
  bool end_update(RecordedUpdate& update);
  /// Records that update again, unless the gradients or the variables lie otherwise now.
  bool repeat_update(const RecordedUpdate& update, std::span<const Tensor> gradients);

  Tape& tape() { return tape_; }
  const Tape& tape() const { return tape_; }
  const std::vector<Variable>& variables() const { return variables_; }
  const std::vector<Assumption>& assumptions() const { return assumptions_; }

  Worker& worker() const override { return worker_; }
  uint32_t trace() const override { return trace_; }
  std::shared_ptr<Storage> allocate(const Meta& meta, const View& region) override;
  void meet(const Tensor& tensor) override;
  Tensors convert(const Op& op, std::span<const Tensor> inputs) override;
  std::array<Scalar, 2> draw(const Generator& generator, bool is_global) override;
  void kernel(const Decision& decision, std::span<const Tensor> inputs,
              std::span<const Tensor> outputs, std::span<const Scalar> scalars) override;
  void copy(const Tensor& source, const View& part, const Tensor& target) override;
  void zero(const Tensor& target) override;
  void transfer(std::span<const Transit> moves, const char* op, Reduction reduction) override;

 private:
  struct Before {
    Tensor tensor;
    TensorState state;
    History history;
    uint64_t version, seen;
  };
  struct Collected {
    Tensor parameter;
    std::string name;
    std::vector<Tensor> parts;
  };

  int known_buffer(const Storage* storage) const;
  int buffer_of(const Tensor& tensor, const plan::Name& name_if_new = {});
  std::shared_ptr<Storage> storage_for(int buffer);
  plan::Operand operand(const Tensor& tensor, const View& view);
  plan::Operand operand(const Tensor& tensor) { return operand(tensor, tensor.view()); }
  Entry& append(plan::Step::Kind kind, const char* op, const Tensor& result);
  void name_results(const Entry& entry);
  void take_gradient(Collected& collected, const std::optional<Layout>& layout, bool accumulates);

  Worker& worker_;
  uint32_t trace_;
  Tape tape_;
  Phase phase_ = Phase::kPrologue;
  std::optional<DType> narrow_;
  int checkpoint_depth_ = 0, micro_batch_ = 0, micro_batches_ = 1;
  uintptr_t next_address_;
  /// Of the storages that are alive: those of the trace, and the variables'.
  std::unordered_map<const Storage*, int> buffers_;
  plan::Forms forms_;
  std::vector<Variable> variables_;
  std::vector<Assumption> assumptions_;
  std::unordered_set<const TensorState*> met_;
  std::vector<Before> before_;
  std::vector<std::unique_ptr<Collected>> collected_;
};

}  // namespace plait::graph
