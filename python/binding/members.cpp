// Each call of a graph looks through all the dicts of its modules.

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

}  // namespace

void bind_members(nb::module_& module) {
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
