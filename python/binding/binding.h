#pragma once

// What the files of the binding share: the default worker, and conversions of the common types.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include "ops/functions.h"
#include "worker/worker.h"

namespace plait::python {

namespace nb = nanobind;

/// The process's one worker. It is made on first use, from the environment.
Worker& default_worker();
/// The innermost running line of Python that is not plait's own. It needs the GIL.
const Site* user_site();
/// A copy of `name` that lives as long as the process.
const char* lasting(std::string_view name);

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
nb::handle wrap(const Tensor& tensor) noexcept;
/// False unless `object` is a Python or NumPy number that a Scalar holds.
bool read_scalar(nb::handle object, Scalar& scalar) noexcept;
/// An Error if it holds more than `kMaxDims`, and a TypeError if it is no sequence of integers.
Dims read_dims(nb::handle sequence);
/// `sbp` is one SBP or a sequence of them.
Layout read_layout(const Placement& placement, nb::handle sbp);
nb::tuple to_tuple(const Dims& dims);
inline DeviceType device_type(bool is_cuda) {
  return is_cuda ? DeviceType::kCuda : DeviceType::kCpu;
}

void bind_values(nb::module_& module);
void bind_tensor(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_casts(nb::module_& module);
void bind_autograd(nb::module_& module);
void bind_comm(nb::module_& module);
void bind_job(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_planning(nb::module_& module);

}  // namespace plait::python

namespace nanobind::detail {

template <>
struct type_caster<plait::Tensor> {
  NB_TYPE_CASTER(plait::Tensor, const_name("Tensor"))
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    const plait::Tensor* tensor = plait::python::unwrap(source);
    if (tensor != nullptr) value = *tensor;
    return tensor != nullptr;
  }
  static handle from_cpp(const plait::Tensor& tensor, rv_policy, cleanup_list*) noexcept {
    return plait::python::wrap(tensor);
  }
};

template <>
struct type_caster<plait::Scalar> {
  NB_TYPE_CASTER(plait::Scalar, const_name("bool | int | float"))
  bool from_python(handle source, uint8_t, cleanup_list*) noexcept {
    return plait::python::read_scalar(source, value);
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
