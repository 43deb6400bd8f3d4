// Each call of a graph looks through all the dicts of its modules.

#include <algorithm>

#include "python/binding/binding.h"

namespace plait::python {
namespace {

/// Visits each key and item of some containers, and after those of one the container, until false.
template <class Visit>
bool all_entries(const nb::list& containers, Visit visit) {
  for (nb::handle container : containers) {
    if (PyDict_Check(container.ptr())) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t place = 0; PyDict_Next(container.ptr(), &place, &key, &value) != 0;) {
        if (!visit(key) || !visit(value)) return false;
      }
    } else {
      const nb::object items = nb::steal(PySequence_Fast(container.ptr(), "expected a container"));
      if (!items.is_valid()) throw nb::python_error();
      PyObject** first = PySequence_Fast_ITEMS(items.ptr());
      if (!std::all_of(first, first + PySequence_Fast_GET_SIZE(items.ptr()), visit)) return false;
    }
    if (!visit(container.ptr())) return false;
  }
  return true;
}

}  // namespace

void bind_dict_entries(nb::module_& module) {
  module.def(
      "entries_of", [](const nb::list& containers) -> Object<"list[Any]"> {
        nb::list entries;
        all_entries(containers, [&](nb::handle item) {
          entries.append(item);
          return true;
        });
        return entries;
      });
  module.def("have_entries", [](const nb::list& containers, const nb::list& entries) {
    size_t index = 0;
    const auto is_next = [&](PyObject* item) {
      return index < entries.size() && PyList_GET_ITEM(entries.ptr(), index++) == item;
    };
    return all_entries(containers, is_next) && index == entries.size();
  });
}

}  // namespace plait::python
