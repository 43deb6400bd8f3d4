// Tracing a graph.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "graph/capture.h"
#include "graph/passes.h"
#include "python/binding/binding.h"
#include "worker/thread_state.h"
#include "worker/worker.h"

namespace plait::python {
namespace {

using namespace nb::literals;
using graph::Capture;
using TensorList = const std::vector<Tensor>&;

/// Python may hold what C++ only declares.
struct Update {
  std::shared_ptr<graph::RecordedUpdate> record;
};

/// The scopes around that of the running module.
thread_local std::vector<const char*> outer_scopes;

void name_variables(Capture& capture, const nb::dict& tensors) {
  const Scoped one_line(this_thread.known_site, capture.worker().site());
  capture.expect_variables(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    capture.name_variable(nb::cast<Tensor>(tensor), nb::cast<std::string_view>(name));
  }
}

void name_other_variables(Capture& capture, const nb::dict& tensors) {
  nb::dict others;
  for (const auto& [name, tensor] : tensors) {
    if (!capture.has_variable(nb::cast<Tensor>(tensor))) others[name] = tensor;
  }
  name_variables(capture, others);
}

}  // namespace

void bind_capture(nb::module_& module) {
  nb::class_<Update>(module, "RecordedUpdate").def("is_current", [](const Update& self) {
    return graph::is_current(*self.record);
  });
  nb::enum_<graph::Phase>(module, "Phase")
      .value("prologue", graph::Phase::kPrologue)
      .value("collect", graph::Phase::kCollect)
      .value("forward", graph::Phase::kForward)
      .value("backward", graph::Phase::kBackward)
      .value("epilogue", graph::Phase::kEpilogue)
      .value("update", graph::Phase::kUpdate);
  nb::class_<graph::Passes>(module, "Passes")
      .def(nb::init<>())
      .def_rw("drop_dead_steps", &graph::Passes::drop_dead_steps)
      .def_rw("recompute", &graph::Passes::recompute)
      .def_rw("interleave_stages", &graph::Passes::interleave_stages)
      .def_rw("work_in_place", &graph::Passes::work_in_place)
      .def_rw("reuse_memory", &graph::Passes::reuse_memory);
  nb::class_<Capture>(module, "Capture",
                      "Records this thread's work from now until `stop`; see graph/capture.h.")
      .def("__init__", [](Capture* self) { new (self) Capture(default_worker()); })
      .def("stop", &Capture::stop)
      .def("pause",
           [](Capture& self, bool paused) { this_thread.recorder = paused ? nullptr : &self; })
      .def("add_input",
           [](Capture& self, const Tensor& like) { return self.add_input(like.meta()); })
      .def("add_output", &Capture::add_output)
      .def("has_made",
           [](const Capture& self, const Tensor& x) { return x->trace == self.trace(); })
      .def("has_met", &Capture::has_met)
      .def("name_variable", &Capture::name_variable)
      .def("name_variables", name_variables)
      .def("name_other_variables", name_other_variables, "Those whose memory it does not use yet.")
      .def("size",
           [](const Capture& self) {
             return std::tuple(self.tape().entries.size(), self.tape().buffers.size());
           })
      .def("reserve",
           [](Capture& self, size_t entries, size_t buffers) {
             self.tape().entries.reserve(entries);
             self.tape().buffers.reserve(buffers);
           })
      .def("set_phase", &Capture::set_phase, "phase"_a, "micro_batch"_a = 0)
      .def("set_narrow_dtype", &Capture::set_narrow_dtype)
      .def("enter_scope",
           [](Capture&, std::string_view path) {
             outer_scopes.push_back(std::exchange(this_thread.scope, lasting(path)));
           })
      .def("leave_scope",
           [](Capture&) {
             PLAIT_ASSERT(!outer_scopes.empty());
             this_thread.scope = outer_scopes.back();
             outer_scopes.pop_back();
           })
      .def("enter_checkpoint", &Capture::enter_checkpoint)
      .def("leave_checkpoint", &Capture::leave_checkpoint)
      .def(
          "collect_gradient",
          [](Capture& self, const Tensor& parameter, const std::string& name, Sbps sbp,
             bool accumulates) {
            std::optional<Layout> layout;
            if (!sbp.is_none()) layout = read_layout(parameter.placement(), sbp);
            self.collect_gradient(parameter, name, layout, accumulates);
          },
          "parameter"_a, "name"_a, "sbp"_a.none(), "accumulates"_a)
      .def("return_gradients", &Capture::return_gradients)
      .def("begin_update",
           [](Capture& self, TensorList gradients) { return Update{self.begin_update(gradients)}; })
      .def("end_update", [](Capture& self, Update& kept) { return self.end_update(*kept.record); })
      .def("repeat_update",
           [](Capture& self, const Update& kept, TensorList gradients) {
             const Scoped one_line(this_thread.known_site, self.worker().site());
             return self.repeat_update(*kept.record, gradients);
           })
      .def("repeat", [](Capture& self, TensorList inputs, TensorList replacements,
                        TensorList results) { return self.repeat(inputs, replacements, results); });
}

}  // namespace plait::python
