#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "control/log.h"
#include "core/error.h"
#include "graph/compile.h"
#include "graph/executor.h"
#include "graph/load.h"
#include "graph/packing.h"
#include "graph/report.h"
#include "plan/file.h"
#include "python/binding/binding.h"
#include "worker/claims.h"
#include "worker/dry_run.h"
#include "worker/thread_state.h"
#include "worker/views.h"

namespace plait::python {
namespace {

using namespace nb::literals;
using graph::Capture;
using graph::Executor;
using TensorList = const std::vector<Tensor>&;

/// Python may hold what C++ only declares.
struct Update {
  std::shared_ptr<graph::RecordedUpdate> record;
};

/// The scopes around that of the running module.
thread_local std::vector<const char*> outer_scopes;

void name_variables(Capture& capture, const nb::dict& tensors) {
  const Scoped one_line(this_thread.known_site, capture.worker().site());
  for (const auto& [name, tensor] : tensors) {
    capture.name_variable(nb::cast<Tensor>(tensor), nb::cast<std::string>(name));
  }
}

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

Object<"list[tuple[Any, ...]]"> tensors_of(const plan::Fragment& fragment) {
  constexpr const char* kRoles[] = {"chunk", "accumulator", "input", "output", "variable"};
  nb::list tensors;
  for (int index = 0; index < std::ssize(fragment.buffers); ++index) {
    const plan::Buffer& one = fragment.buffers[index];
    if (one.nbytes == 0 || (one.role == plan::Role::kChunk && !one.is_used())) continue;
    tensors.append(nb::make_tuple(one.name, kRoles[static_cast<int>(one.role)], one.nbytes,
                                  to_tuple(fragment.shape_of(one)), one.meta.dtype(), one.first,
                                  one.end, fragment.buffers[fragment.block_of(index)].offset,
                                  one.in_place_of != plan::kNoBuffer, name_of(one.site)));
  }
  return tensors;
}

/// Its shape, dtype, device, and if it is global its placement and SBPs.
nb::tuple to_python(const Meta& meta) {
  nb::list sbps;
  for (Sbp sbp : meta.layout().sbp()) sbps.append(sbp);
  const std::string device(name_of(meta.device()));
  return nb::make_tuple(to_tuple(meta.shape()), meta.dtype(), device,
                        meta.is_global() ? nb::cast(meta.placement()) : nb::none(),
                        nb::tuple(sbps));
}

Object<"list[tuple[tuple[int, ...], dtype, str, placement | None, tuple[sbp, ...]]]"> metas_of(
    const plan::Fragment& fragment, const std::vector<int>& buffers) {
  nb::list metas;
  for (int buffer : buffers) metas.append(to_python(fragment.buffers[buffer].meta));
  return metas;
}

std::vector<int> ranks_of(const plan::Plan& plan) {
  const Placement group = graph::ranks_of(plan.fragment.buffers, plan.fragment.rank);
  return group ? group.ranks() : std::vector<int>();
}

Placement line_of(const std::vector<int>& ranks) {
  return {DeviceType::kCpu, ranks, {std::ssize(ranks)}};
}

/// Whether a run leaves no trace: it writes no variable, draws nothing and sends nothing.
bool is_pure(const plan::Plan& plan) {
  const auto is_written = [&](const plan::Variable& variable) {
    return plan.fragment.buffers[variable.buffer].is_written;
  };
  return plan.draws.empty() && std::ranges::none_of(plan.variables, is_written) &&
         std::ranges::count(plan.fragment.steps, plan::Step::Kind::kTransfer, &plan::Step::kind) ==
             0;
}

/// `data` is bytes, or a dense local tensor of them on the CPU.
plan::Plan read_plan(nb::handle data) {
  if (const Tensor* tensor = unwrap(data)) {
    refresh(*tensor);
    const View& view = tensor->view();
    PLAIT_ASSERT(tensor->device() == DeviceType::kCpu && view.is_contiguous());
    check_has_values(*tensor);
    tensor->worker().synchronize(DeviceType::kCpu);
    return plan::from_bytes({view.as<const char>(), static_cast<size_t>(view.nbytes())});
  }
  const auto bytes = nb::steal<nb::bytes>(PyBytes_FromObject(data.ptr()));
  if (!bytes.is_valid()) throw nb::python_error();
  return plan::from_bytes({bytes.c_str(), bytes.size()});
}

void bind_plan(nb::module_& module) {
  using plan::Plan;
  nb::class_<Plan>(module, "Plan", "One rank's compiled graph as plain data.")
      .def("__init__", [](Plan* self, nb::handle data) { new (self) Plan(read_plan(data)); })
      .def("to_bytes",
           [](const Plan& self) {
             const std::string bytes = plan::to_bytes(self);
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("check_world_size", [](const Plan& x) { graph::check_world_size(default_worker(), x); })
      .def_rw("name", &Plan::name)
      .def_rw("host", &Plan::host)
      .def_rw("id", &Plan::id)
      .def_ro("world_size", &Plan::world_size)
      .def_prop_ro("rank", [](const Plan& self) { return self.fragment.rank; })
      .def_prop_ro("ranks", ranks_of)
      .def_prop_ro("is_pure", is_pure)
      .def_prop_ro("inputs", [](const Plan& x) { return metas_of(x.fragment, x.fragment.inputs); })
      .def_prop_ro("outputs",
                   [](const Plan& x) { return metas_of(x.fragment, x.fragment.outputs); })
      .def_prop_ro(
          "variables", [](const Plan& self) -> Object<"dict[str, int]"> {
            nb::dict buffers;
            for (const plan::Variable& each : self.variables)
              buffers[nb::cast(each.name)] = each.buffer;
            return buffers;
          },
          "The number of each one's buffer.");
  module.def("retarget_plan", [](const nb::bytes& data, bool to_cuda) {
    const std::string bytes = plan::retargeted({data.c_str(), data.size()},
                                               to_cuda ? DeviceType::kCuda : DeviceType::kCpu);
    return nb::bytes(bytes.data(), bytes.size());
  });
  module.def("refuse_plan", [](const std::vector<int>& ranks, const std::string& reason) {
    graph::refuse_load(default_worker(), line_of(ranks), reason);
  });
  module.def("tell_turn", [](const std::vector<int>& ranks, uint64_t key) {
    tell(default_worker(), "a call of a shared graph", ranks.at(0), ranks, key);
    return key;
  });
}

using ChunkPtr = std::shared_ptr<graph::Chunk>;

void compile(Executor* self, Capture& capture, const graph::Passes& passes, const nb::dict& tensors,
             const nb::dict& starts, int numbers, ChunkPtr chunk) {
  std::vector<graph::Named> named;
  named.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) {
    named.push_back({nb::cast<std::string>(name), nb::cast<Tensor>(tensor)});
    if (PyObject* start = PyDict_GetItem(starts.ptr(), name.ptr())) {
      named.back().start = nb::cast<double>(nb::handle(start));
    }
  }
  graph::BoundPlan bound =
      graph::bind_trace(capture, graph::compile(capture.worker(), capture.tape(), passes), named);
  bound.plan->numbers = numbers;
  new (self) Executor(capture.worker(), std::move(bound), std::move(chunk));
}

graph::TensorsByName by_name(const nb::dict& given) {
  graph::TensorsByName tensors(given.size());
  for (const auto& [name, tensor] : given) {
    tensors.emplace(nb::cast<std::string_view>(name), nb::cast<Tensor>(tensor));
  }
  return tensors;
}

/// It leaves `stored` empty.
void load(Executor* self, plan::Plan& stored, const nb::dict& held, const nb::dict& values,
          std::vector<Generator> generators, std::string stamp, ChunkPtr chunk) {
  const graph::Sources sources{by_name(held), by_name(values), std::move(generators),
                               std::move(stamp)};
  Worker& worker = default_worker();
  new (self)
      Executor(worker, graph::load(worker, std::exchange(stored, {}), sources), std::move(chunk));
}

/// A local tensor on the memory of this rank's region.
Tensor region_of(const Tensor& tensor) {
  if (!tensor.is_global()) return tensor.alias();
  if (!tensor.is_held_here()) return Tensor::allocate(tensor.worker(), Meta({0}, tensor.dtype()));
  return Tensor::on_storage(
      tensor.worker(), Meta(tensor.view().shape, tensor.dtype(), Layout::local(tensor.device())),
      tensor->storage, tensor.view());
}

Object<"dict[str, Tensor]"> variables_of(const Executor& self,
                                         const std::vector<std::string>& names, bool regions) {
  const std::unordered_set<std::string_view> wanted(names.begin(), names.end());
  nb::dict tensors;
  for (size_t i = 0; i < self.bound().variables.size() && !wanted.empty(); ++i) {
    const std::string& name = self.plan().variables[i].name;
    const Tensor& tensor = self.bound().variables[i];
    if (!tensor || !wanted.contains(name)) continue;
    tensors[nb::cast(name)] = regions ? region_of(tensor) : tensor.alias();
  }
  return tensors;
}

void bind_executor(nb::module_& module) {
  nb::class_<graph::Chunk>(module, "Chunk").def(nb::init<>());
  nb::class_<Executor>(module, "Executor")
      .def("__init__", compile, "Compiles, with all the ranks of the graph.")
      .def("__init__", load, "Loads, with all the ranks of the graph, and leaves the plan empty.")
      .def_prop_ro("plan", [](const Executor& self) { return self.bound().plan; })
      .def("variables", variables_of, "names"_a, "regions"_a = false)
      .def("generators", [](const Executor& self) { return self.bound().generators; })
      .def("accepts", [](const Executor& self, TensorList inputs) { return self.accepts(inputs); })
      .def("is_current", &Executor::is_current)
      .def(
          "run",
          [](Executor& self, TensorList inputs, const std::vector<Scalar>& numbers,
             const std::function<bool(TensorList)>& may_update) {
            return self.run(inputs, numbers, may_update);
          },
          "inputs"_a, "numbers"_a, "may_update"_a.none())
      .def(
          "memory", [](const Executor& self) -> Object<"tuple[int, int, int, int]"> {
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
  bind_plan(module);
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
