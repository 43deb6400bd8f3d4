#pragma once

// What the files of the binding share: the default worker, and conversions of the common types.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <algorithm>

#include "core/intern.h"
#include "ops/functions.h"
#include "worker/worker.h"

namespace plait::python {

namespace nb = nanobind;

/// A Python type, as `_C.pyi` is to spell it.
template <size_t kSize>
struct Spelling {
  constexpr Spelling(const char (&words)[kSize]) { std::copy_n(words, kSize, text); }
  char text[kSize]{};
};
template <Spelling>
struct Spelled {};

/// An `nb::object` and an `nb::handle` that tell the stub's generator their type. It is not
/// checked.
template <Spelling kType>
using Object = nb::typed<nb::object, Spelled<kType>>;
template <Spelling kType>
using Handle = nb::typed<nb::handle, Spelled<kType>>;
using Ints = Handle<"Sequence[SupportsIndex]">;
using Sbps = Handle<"sbp | Sequence[sbp]">;

/// The process's one worker. It is made on first use, from the environment.
Worker& default_worker();
/// The innermost running line of Python that is not plait's own. It needs the GIL.
const Site* user_site();

/// The C++ half of a Python tensor.
struct TensorBase {
  explicit TensorBase(Tensor tensor) : tensor(std::move(tensor)) {}
  ~TensorBase();
  TensorBase(const TensorBase&) = delete;
  TensorBase& operator=(const TensorBase&) = delete;

  Tensor tensor;
};

/// Null unless `object` is a tensor.
const Tensor* unwrap(nb::handle object) noexcept;
/// A new reference to the tensor's one Python object, or to None.
nb::handle wrap(Tensor tensor) noexcept;
/// False unless `object` is a Python or NumPy number that a Scalar holds.
bool read_scalar(nb::handle object, Scalar& scalar) noexcept;
/// An object that is not a number has no value.
std::vector<std::optional<Scalar>> read_numbers(const nb::list& objects);
/// An Error if it holds more than `kMaxDims`, and a TypeError if it is no sequence of integers.
Dims read_dims(nb::handle sequence);
/// `sbp` is one SBP or a sequence of them.
Layout read_layout(const Placement& placement, nb::handle sbp);
nb::tuple to_tuple(const Dims& dims);
inline nb::bytes to_python_bytes(std::string_view data) {
  return nb::bytes(data.data(), data.size());
}
inline DeviceType device_type(bool is_cuda) {
  return is_cuda ? DeviceType::kCuda : DeviceType::kCpu;
}

void bind_values(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_redistribute(nb::module_& module);
void bind_autograd(nb::module_& module);
void bind_comm(nb::module_& module);
void bind_job(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_dict_entries(nb::module_& module);
void bind_capture(nb::module_& module);
void bind_scalars(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_planning(nb::module_& module);

}  // namespace plait::python

namespace nanobind::detail {

template <plait::python::Spelling kType>
struct type_caster<plait::python::Spelled<kType>> {
  static constexpr auto Name = const_name(kType.text);
};

/// It lends the Python object's own handle, since counting references is much of a small op's time.
template <>
struct type_caster<plait::Tensor> {
  using Value = plait::Tensor;
  template <class>
  using Cast = const Value&;
  static constexpr auto Name = const_name("Tensor");

  template <class>
  static constexpr bool can_cast() {
    return true;
  }
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    tensor = plait::python::unwrap(source);
    return tensor != nullptr;
  }
  static handle from_cpp(Value made, rv_policy, cleanup_list*) noexcept {
    return plait::python::wrap(std::move(made));
  }
  explicit operator const Value&() const { return *tensor; }

  const Value* tensor = nullptr;
};

template <>
struct type_caster<plait::Scalar> {
  NB_TYPE_CASTER(plait::Scalar, const_name("bool | int | float"))
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    return plait::python::read_scalar(source, value);
  }
  static handle from_cpp(Value number, rv_policy, cleanup_list*) noexcept {
    if (number.kind() == plait::NumberKind::kBool) return PyBool_FromLong(number.as_int());
    return number.is_floating() ? PyFloat_FromDouble(number.as_double())
                                : PyLong_FromLongLong(number.as_int());
  }
};

template <>
struct type_caster<plait::ops::Operand> {
  NB_TYPE_CASTER(plait::ops::Operand, const_name("Tensor | bool | int | float"))
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    const plait::Tensor* tensor = plait::python::unwrap(source);
    value.tensor = tensor != nullptr ? *tensor : plait::Tensor();
    return tensor != nullptr || plait::python::read_scalar(source, value.number);
  }
};

}  // namespace nanobind::detail
