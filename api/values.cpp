#include "api/values.h"

#include "core/error.h"
#include "ops/functions.h"
#include "worker/layout/redistribute.h"
#include "worker/worker.h"

namespace plait {
namespace {

void check_size(const Meta& meta, size_t nbytes) {
  if (meta.nbytes() == nbytes) return;
  fail<ValueError>("a tensor of shape {} has {} values, but the memory holds {}", meta.shape(),
                   meta.shape().product(), static_cast<double>(nbytes) / size_of(meta.dtype()));
}

}  // namespace

Tensor from_bytes(Worker& worker, std::span<const std::byte> bytes, DType dtype,
                  const Dims& shape) {
  const Meta meta(shape, dtype);
  check_size(meta, bytes.size());
  Tensor tensor = Tensor::allocate(worker, meta);
  std::copy(bytes.begin(), bytes.end(), tensor.view().data);
  return tensor;
}

void to_bytes(const Tensor& tensor, DType dtype, std::span<std::byte> bytes) {
  check_size(Meta(tensor.shape(), dtype), bytes.size());
  const Tensor whole = to_device(whole_value(tensor), DeviceType::kCpu);
  Tensor dense = ops::cast(whole, dtype);
  if (!dense.view().is_contiguous()) dense = dense.dense_copy();
  tensor.worker().synchronize(DeviceType::kCpu);
  std::copy_n(dense.view().data, bytes.size(), bytes.begin());
}

}  // namespace plait
