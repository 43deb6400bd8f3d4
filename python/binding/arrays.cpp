// Sharing memory with other libraries' arrays.

#include <nanobind/ndarray.h>

#include "core/error.h"
#include "python/binding/binding.h"
#include "worker/recorder.h"
#include "worker/views.h"

namespace plait::python {
namespace {

nb::dlpack::dtype dlpack_type(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_floating(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::kBool) code = Code::Bool;
  if (dtype == DType::kUInt8) code = Code::UInt;
  if (dtype == DType::kBFloat16) code = Code::Bfloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(size_of(dtype) * 8), 1};
}

template <class Array>
Tensor borrow_array(const Array& array, nb::handle source) {
  const auto* dtype = std::ranges::find(kAllDTypes, array.dtype(), dlpack_type);
  if (dtype == kAllDTypes.end()) {
    fail<TypeError>("cannot make a tensor of {} values; convert them to one of plait's dtypes",
                    nb::str(nb::getattr(source, "dtype", nb::str("such"))).c_str());
  }
  const View view{static_cast<std::byte*>(const_cast<void*>(array.data())), *dtype,
                  Dims(std::span(array.shape_ptr(), array.ndim())),
                  Dims(std::span(array.stride_ptr(), array.ndim()))};
  if (view.numel() > 0 && reinterpret_cast<uintptr_t>(view.data) % size_of(*dtype) != 0) {
    fail<ValueError>("the array's memory is not aligned for {}; copy it first", *dtype);
  }
  return Tensor::borrow(default_worker(), view, std::make_shared<Array>(array));
}

Tensor from_array(nb::handle source) {
  if (nb::ndarray<nb::device::cpu> array; nb::try_cast(source, array, false)) {
    return borrow_array(array, source);
  }
  nb::ndarray<nb::device::cpu, nb::ro> array;
  if (!nb::try_cast(source, array, false)) {
    fail<TypeError>("expected an array of numbers in CPU memory, but got {}",
                    nb::type_name(source.type()).c_str());
  }
  Tensor tensor = borrow_array(array, source);
  tensor->storage->write_ban = "it lies on a read-only array; clone() it first";
  return tensor;
}

const View& local_view(const char* op, const Tensor& tensor) {
  if (tensor.is_global()) fail("{}: expected a local tensor; call to_local() first", op);
  refresh(tensor);
  return tensor.view();
}

nb::object to_array(const Tensor& tensor) {
  check_not_tracing("reading a value");
  const View& view = local_view("numpy", tensor);
  if (view.dtype == DType::kBFloat16) fail<TypeError>("NumPy has no bfloat16; call float() first");
  tensor.worker().synchronize();
  using Kept = std::shared_ptr<Storage>;
  const nb::capsule owner(new Kept(tensor->storage),
                          [](void* kept) noexcept { delete static_cast<Kept*>(kept); });
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  void* data = view.data != nullptr ? static_cast<void*>(view.data) : owner.data();
  nb::object array = nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner,
                                            view.strides.begin(), dlpack_type(view.dtype))
                         .cast(nb::rv_policy::reference);
  if (tensor->storage->write_ban != nullptr) array.attr("setflags")(false);
  return array;
}

Tensor reinterpret(const Tensor& tensor, DType dtype) {
  View view = local_view("view", tensor);
  if (size_of(dtype) != size_of(view.dtype)) {
    fail("view: {} and {} differ in width", view.dtype, dtype);
  }
  view.dtype = dtype;
  return Tensor::on_storage(tensor.worker(), Meta(view.shape, dtype), tensor->storage, view);
}

Tensor empty_strided(nb::handle sizes, nb::handle steps, DType dtype) {
  const Meta meta(read_dims(sizes), dtype);
  const Dims strides = read_dims(steps);
  if (strides.size() != meta.ndim()) {
    fail("empty_strided: shape {} and strides {} differ in length", meta.shape(), strides);
  }
  int64_t span = 1;
  for (int axis = 0; axis < meta.ndim(); ++axis) {
    int64_t reach = 0;
    if (strides[axis] < 0 ||
        __builtin_mul_overflow(meta.shape()[axis] - 1, strides[axis], &reach) ||
        __builtin_add_overflow(span, reach, &span)) {
      fail("empty_strided: the strides {} are negative or too large", strides);
    }
  }
  const Tensor flat = ops::empty(default_worker(), Meta({meta.nbytes() > 0 ? span : 0}, dtype));
  return Tensor::on_storage(default_worker(), meta, flat->storage,
                            {flat.view().data, dtype, meta.shape(), strides});
}

}  // namespace

void bind_arrays(nb::module_& module) {
  module.def("from_array", from_array);
  module.def("to_array", to_array);
  module.def("reinterpret", reinterpret);
  module.def("empty_strided", empty_strided);
}

}  // namespace plait::python
