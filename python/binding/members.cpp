// Each call, compile and load of a graph looks through all the dicts of its modules.

#include <memory_resource>
#include <unordered_set>

#include "python/binding/binding.h"

namespace plait::python {
namespace {

/// Visits each key and value of some dicts, and after those of one the dict itself, until false.
template <class Visit>
bool all_entries(const nb::list& dicts, Visit visit) {
  for (nb::handle dict : dicts) {
    if (!PyDict_Check(dict.ptr())) throw nb::type_error("expected a list of dicts");
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dict.ptr(), &place, &key, &value) != 0;) {
      if (!visit(key) || !visit(value)) return false;
    }
    if (!visit(dict.ptr())) return false;
  }
  return true;
}

/// Makes too deep a recursion a RecursionError.
struct Level {
  Level() {
    if (Py_EnterRecursiveCall(" in the modules of a graph") != 0) throw nb::python_error();
  }
  ~Level() { Py_LeaveRecursiveCall(); }
};

/// What is held twice comes once, under its first name.
class ModuleWalk {
 public:
  /// Its parameters are named before its buffers.
  void add(nb::handle path, nb::handle top) {
    visit(path, top);
    for (const auto& [prefix, table] : std::exchange(buffers_, {})) name_tensors(prefix, table);
  }

  nb::list modules, paths, tables;
  nb::dict tensors;

 private:
  /// As an f-string would, for a name of a subclass of str.
  static nb::object joined(nb::handle prefix, nb::handle name) {
    const nb::object text = nb::steal(PyObject_Format(name.ptr(), nullptr));
    if (!text) throw nb::python_error();
    nb::object whole = nb::steal(PyUnicode_Concat(prefix.ptr(), text.ptr()));
    if (!whole) throw nb::python_error();
    return whole;
  }

  void visit(nb::handle path, nb::handle module) {
    if (module.is_none() || !seen_.insert(module.ptr()).second) return;
    modules.append(module);
    paths.append(path);
    const auto table = [&](nb::handle name) {
      auto found = nb::cast<nb::dict>(nb::getattr(module, name));
      tables.append(found);
      return found;
    };
    const nb::object prefix = joined(path, dot_);
    name_tensors(prefix, table(parameters_name_));
    if (nb::dict own = table(buffers_name_); !own.empty()) {
      buffers_.emplace_back(prefix, std::move(own));
    }
    const Level level;
    for (const auto& [name, child] : table(modules_name_)) visit(joined(prefix, name), child);
  }

  void name_tensors(nb::handle prefix, const nb::dict& table) {
    for (const auto& [name, tensor] : table) {
      if (tensor.is_none() || !seen_.insert(tensor.ptr()).second) continue;
      tensors[joined(prefix, name)] = tensor;
    }
  }

  static nb::object interned(const char* text) {
    return nb::steal(PyUnicode_InternFromString(text));
  }

  const nb::object dot_ = interned("."), parameters_name_ = interned("_parameters"),
                   buffers_name_ = interned("_buffers"), modules_name_ = interned("_modules");
  std::pmr::monotonic_buffer_resource nodes_;
  std::pmr::unordered_set<PyObject*> seen_{1024, &nodes_};
  std::vector<std::pair<nb::object, nb::dict>> buffers_;
};

}  // namespace

void bind_members(nb::module_& module) {
  module.def(
      "walk_modules",
      [](const nb::dict& tops)
          -> Object<"tuple[list[Any], list[str], dict[str, Tensor], list[dict[str, Any]]]"> {
        ModuleWalk walk;
        for (const auto& [name, top] : tops) walk.add(name, top);
        return nb::make_tuple(walk.modules, walk.paths, walk.tensors, walk.tables);
      },
      "The modules, their paths, their tensors by name, and their dicts of members.");
  module.def(
      "entries_of", [](const nb::list& dicts) -> Object<"list[Any]"> {
        nb::list entries;
        all_entries(dicts, [&](nb::handle item) {
          entries.append(item);
          return true;
        });
        return entries;
      });
  module.def("have_entries", [](const nb::list& dicts, const nb::list& entries) {
    size_t index = 0;
    const auto is_next = [&](PyObject* item) {
      return index < entries.size() && PyList_GET_ITEM(entries.ptr(), index++) == item;
    };
    return all_entries(dicts, is_next) && index == entries.size();
  });
}

}  // namespace plait::python
