// The start and the end of a rank's membership of its job; plait/_job/lifecycle.py decides when.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "control/log.h"
#include "control/starters.h"
#include "control/system.h"
#include "python/binding/binding.h"

namespace plait::python {
namespace {

std::string embed(const nb::typed<nb::callable, std::pair<std::string, std::string>()>& locate) {
  Member& member = default_worker().member();
  // The reference is never given back, as the member outlives the interpreter.
  const nb::handle function = locate.inc_ref();
  const auto ask_python = [function]() -> Whereabouts {
    const nb::gil_scoped_acquire gil;
    try {
      auto [line, traceback] = nb::cast<std::pair<std::string, std::string>>(function());
      return {std::move(line), std::move(traceback)};
    } catch (const std::exception&) {
      return {};
    }
  };
  member.embed({ask_python, print_line});
  return member.config().ownership();
}

/// Python's exit handlers cannot change the exit status, and `os._exit` would lose unflushed files.
void fail_at_exit(int status) {
  const auto replace_success = [](int chosen, void* failure) {
    if (chosen != 0) return;
    std::fflush(nullptr);
    _exit(*static_cast<int*>(failure));
  };
  on_exit(replace_success, new int(status));
}

std::optional<int> leave(const Parting& parting) {
  Worker& worker = default_worker();
  if (worker.member().is_bystander()) return std::nullopt;
  if (parting.kind == Parting::Kind::kFinished) {
    try {
      worker.finish();
    } catch (const std::runtime_error& error) {
      // If the job has ended for this already, its verdict stands.
      return leave({Parting::Kind::kRaised, error.what()});
    }
  } else {
    worker.abandon();
  }
  const std::optional<Verdict> verdict = worker.member().leave(parting);
  if (!verdict) return std::nullopt;
  if (verdict->status != 0) fail_at_exit(verdict->status);
  return verdict->status;
}

}  // namespace

void bind_job(nb::module_& module) {
  module.def(
      "fail_at_exit", [] { fail_at_exit(EXIT_FAILURE); }, "Turns an exit status of 0 into 1.");
  // Some builds of Python, such as conda's, have no os.memfd_create.
  module.def(
      "memory_file", [] { return checked(memfd_create("plait", MFD_CLOEXEC), "make a file"); },
      "The descriptor of a new, nameless file in memory.");
  module.def("forget_outer_job", forget_outer_job);
  module.def("has_posting", [] { return find_posting().value_or(Posting{}).world_size > 1; });
  module.def("core_share", share_of_cores);
  module.def("node_count", [] {
    Worker& worker = default_worker();
    return worker.dry_run() != nullptr ? worker.config().node_count
                                       : worker.member().machine_count();
  });
  module.def("machines", [] {
    Worker& worker = default_worker();
    if (worker.dry_run() == nullptr) return worker.member().machines();
    std::vector<int> machines;
    for (int rank : worker.world().ranks())
      machines.push_back(rank / worker.config().node_sizes[0]);
    return machines;
  });
  module.def(
      "record_save",
      [](const nb::bytes& draft, bool is_writing) {
        default_worker().member().record_save({draft.c_str(), draft.size()}, is_writing);
      },
      "Tells the job of a background save, by the path of its draft index; empty forgets it.");
  module.def("embed_job", &embed);
  module.def("join_job", [] { default_worker().member().join(); });
  module.def("is_bystander", [] { return default_worker().member().is_bystander(); });
  module.def(
      "finish_job", [] { return leave({}); },
      "Leaves the job, and gives the status that it failed with, if it did.");
  module.def("fail_job",
             [](const std::string& exception, const std::string& traceback, int status) {
               return leave({Parting::Kind::kRaised, exception, traceback, status});
             });
  module.def("abort_job", [](const std::string& message, int status) {
    return leave({Parting::Kind::kAborted, message, "", status});
  });
}

}  // namespace plait::python
