#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "control/log.h"
#include "graph/compile.h"
#include "graph/executor.h"
#include "graph/packing.h"
#include "graph/report.h"
#include "python/binding/binding.h"
#include "worker/thread_state.h"

namespace plait::python {
namespace {

using namespace nb::literals;
using graph::Capture;
using graph::Executor;
using TensorList = const std::vector<Tensor>&;

void bind_capture(nb::module_& module) {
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
  nb::class_<Capture>(module, "Capture")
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
      .def("set_phase", &Capture::set_phase, "phase"_a, "micro_batch"_a = 0)
      .def("set_narrow_dtype", &Capture::set_narrow_dtype)
      .def("set_scope",
           [](Capture&, const std::string& path) {
             return std::exchange(this_thread.scope, lasting(path));
           })
      .def("enter_checkpoint", &Capture::enter_checkpoint)
      .def("leave_checkpoint", &Capture::leave_checkpoint)
      .def(
          "collect_gradient",
          [](Capture& self, const Tensor& parameter, const std::string& name, nb::handle sbp,
             bool accumulates) {
            std::optional<Layout> layout;
            if (!sbp.is_none()) layout = read_layout(parameter.placement(), sbp);
            self.collect_gradient(parameter, name, layout, accumulates);
          },
          "parameter"_a, "name"_a, "sbp"_a.none(), "accumulates"_a)
      .def("return_gradients", &Capture::return_gradients)
      .def("repeat", [](Capture& self, TensorList inputs, TensorList replacements,
                        TensorList results) { return self.repeat(inputs, replacements, results); });
}

nb::list tensors_of(const plan::Fragment& fragment) {
  constexpr const char* kRoles[] = {"chunk", "accumulator", "input", "output", "variable"};
  nb::list tensors;
  for (int index = 0; index < std::ssize(fragment.buffers); ++index) {
    const plan::Buffer& one = fragment.buffers[index];
    if (one.nbytes == 0 || (one.role == plan::Role::kChunk && !one.is_used())) continue;
    tensors.append(nb::make_tuple(one.name, kRoles[static_cast<int>(one.role)], one.nbytes,
                                  to_tuple(one.shape), one.meta.dtype(), one.first, one.end,
                                  fragment.buffers[fragment.block_of(index)].offset,
                                  one.in_place_of != plan::kNoBuffer, name_of(one.site)));
  }
  return tensors;
}

void bind_executor(nb::module_& module) {
  nb::class_<Executor>(module, "Executor")
      .def("__init__",
           [](Executor* self, Capture& capture, const graph::Passes& passes) {
             new (self) Executor(capture, graph::compile(default_worker(), capture.tape(), passes));
           })
      .def("is_current", &Executor::is_current)
      .def(
          "run",
          [](Executor& self, TensorList inputs, const std::vector<Scalar>& numbers,
             const std::function<bool(TensorList)>& may_update) {
            return self.run(inputs, numbers, may_update);
          },
          "inputs"_a, "numbers"_a, "may_update"_a.none())
      .def("memory",
           [](const Executor& self) {
             const graph::MemoryReport report = graph::report_memory(self.fragment());
             return nb::make_tuple(report.chunk.nbytes, report.unreused.nbytes,
                                   report.variables.nbytes, report.lower_bound);
           })
      .def("tensors", [](const Executor& self) { return tensors_of(self.fragment()); })
      .def("memory_log", [](const Executor& self, const std::string& name, int level) {
        return graph::memory_log(self.fragment(), name, level);
      });
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_capture(module);
  bind_executor(module);
  module.def("user_line", [] { return name_of(user_site()); });
  module.def("log_verbosity", log_verbosity);
  module.def("log", [](const std::string& line) { log_always(line); });
  module.def(
      "pack",
      [](const std::vector<std::tuple<int64_t, int64_t, int64_t>>& buffers,
         std::optional<double> seconds) {
        std::vector<graph::Lifetime> lifetimes;
        lifetimes.reserve(buffers.size());
        for (const auto& [first, end, size] : buffers) lifetimes.push_back({first, end, size});
        const nb::gil_scoped_release released;
        return graph::pack(lifetimes, seconds);
      },
      "buffers"_a, "seconds"_a.none());
}

}  // namespace plait::python
