#pragma once

#include "plan/scalars.h"
#include "python/binding/binding.h"

namespace plait::python {

/// An object that is not a number has no value.
std::vector<plan::Number> read_numbers(const nb::list& objects);
/// None if it has no value.
Object<"Any"> to_python(plan::Number number);

void bind_scalars(nb::module_& module);

}  // namespace plait::python
