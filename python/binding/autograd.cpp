#include "worker/autograd/autograd.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "python/binding/binding.h"
#include "python/binding/collector.h"
#include "worker/autograd/backward.h"
#include "worker/autograd/recomputation.h"
#include "worker/tensor/views.h"
#include "worker/thread_state.h"

namespace plait::python {
namespace {

using MaybeTensors = std::vector<std::optional<Tensor>>;
using AnyCallable = nb::typed<nb::callable, nb::object(...)>;

/// The backward step of an `autograd.Function`.
class FunctionNode : public Node {
 public:
  FunctionNode(const char* name, const std::vector<Tensor>& inputs, nb::handle backward,
               nb::handle release)
      : Node(default_worker(), name, inputs, Wants::kAsItArrives),
        callbacks_(nb::make_tuple(backward, release)) {
    python_object = callbacks_.id();
    for (const Tensor& input : inputs) inputs_.push_back(input.meta());
  }

  Tensors apply(Tensors grads, std::span<const uint8_t> needs) override {
    // A saved output has no edge, which would make a cycle, and nor has what a checkpoint gives
    // back. Each gets one when it is used.
    const std::function attach = [self = shared_from_this()](const Tensor& saved, int number,
                                                             bool is_output) {
      Tensor tracked = saved.alias();
      set_edge(tracked, is_output ? Edge{self, number} : self->next[number]);
      return tracked;
    };
    const auto returned = nb::cast<MaybeTensors>(
        callbacks_.get()[0](std::vector(grads.begin(), grads.end()), attach));
    Tensors results(inputs_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      if (const auto& grad = returned.at(i); grad && needs[i]) results[i] = fit(*grad, i);
    }
    return results;
  }

  void release() override { callbacks_.get()[1](); }

 private:
  Tensor fit(const Tensor& grad, size_t index) const {
    const Meta& input = inputs_[index];
    const int added = grad.ndim() - input.ndim();
    bool fits = added >= 0 && grad.layout().lies_with(input.layout());
    for (int axis = 0; fits && axis < input.ndim(); ++axis) {
      fits = input.shape()[axis] == 1 || input.shape()[axis] == grad.shape()[added + axis];
    }
    if (!fits) {
      fail("{} returned an invalid gradient for tensor {}: it is {}, but that input is {}", name,
           index, grad.meta(), input);
    }
    return ops::cast(ops::sum_to_shape(grad, input.shape()), input.dtype());
  }

  std::vector<Meta> inputs_;
  /// `backward` and `release`.
  PythonReference callbacks_;
};

std::vector<Tensor> record_function(const std::string& name, const std::vector<Tensor>& inputs,
                                    std::vector<Tensor> outputs,
                                    const std::vector<bool>& differentiable,
                                    const std::vector<bool>& dirty, const AnyCallable& backward,
                                    const AnyCallable& release) {
  const auto node = std::make_shared<FunctionNode>(intern(name), inputs, backward, release);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (dirty.at(i)) {
      check_writable(intern(name), outputs[i], true);
    } else {
      outputs[i] = ops::detach(outputs[i]);
    }
    if (!differentiable.at(i)) {
      node->outputs.push_back(outputs[i].meta());
      continue;
    }
    node->add_output(outputs[i]);
    if (dirty[i]) write_back(outputs[i]);
  }
  return outputs;
}

std::vector<Tensor> run_backward(const std::vector<Tensor>& roots, const MaybeTensors& given,
                                 bool retain_graph, bool create_graph,
                                 const std::vector<Tensor>& inputs, bool accumulate) {
  std::vector<Tensor> grads;
  grads.reserve(given.size());
  for (const auto& grad : given) grads.push_back(grad.value_or(Tensor()));
  return backward(roots, grads, {retain_graph, create_graph, inputs, accumulate});
}

Object<"Any"> checkpoint(const std::vector<Tensor>& inputs, const AnyCallable& first_run,
                         const AnyCallable& second_run) {
  PythonReference again(second_run);
  void* const python_object = again.id();
  const auto recomputation = std::make_shared<Recomputation>(
      default_worker(),
      [again = std::move(again)](const std::vector<Tensor>& stand_ins) { again.get()(stand_ins); });
  recomputation->python_object = python_object;
  nb::object result;
  recomputation->run_first(inputs, [&] { result = first_run(); });
  return result;
}

void bind_checkpointing(nb::module_& module) {
  module.def("checkpoint", checkpoint,
             "Returns `first_run()`. The backward pass calls `second_run(inputs)`.");
  module.def("is_checkpointing", [] { return FunctionRun::current() != nullptr; });
  nb::class_<SavedTensor>(module, "SavedTensor", "A value that a checkpoint drops and gives back.")
      .def("__init__",
           [](SavedTensor* self, const Tensor& tensor, const std::string& user) {
             sync_view(tensor);
             new (self) SavedTensor(tensor.alias(), intern(user));
           })
      .def("get", [](const SavedTensor& self) { return self.get().alias(); });
}

}  // namespace

void bind_autograd(nb::module_& module) {
  nb::class_<Node>(module, "Node", "The backward step of one op, as `Tensor.grad_fn` gives it.",
                   nb::type_slots(kCollectedSlots))
      .def(
          "name", [](const Node& node) { return text("{}_backward", node.name); },
          "The op's name, with \"_backward\".")
      .def("__repr__", [](const Node& node) { return text("<{}_backward>", node.name); });
  module.def(
      "is_grad_enabled", [] { return this_thread.grad_enabled; },
      "Whether this thread's ops are recorded for the backward pass.");
  module.def("set_grad_enabled", [](bool enabled) { this_thread.grad_enabled = enabled; });
  module.def("backward", run_backward,
             nb::sig("def backward(roots: Sequence[Tensor], grads: Sequence[Tensor | None], "
                     "retain_graph: bool, create_graph: bool, inputs: Sequence[Tensor], "
                     "accumulate: bool, /) -> list[Tensor | None]"));
  module.def("record_function", record_function);
  bind_checkpointing(module);
  module.def(
      "settle_grads", [](const std::vector<Tensor>& tensors) { settle_grads(tensors); },
      "Finishes the pending reductions of these gradients together, in buckets.");
}

}  // namespace plait::python
