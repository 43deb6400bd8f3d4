#pragma once

// Copies between tensors and the program's own memory.

#include <vector>

#include "worker/tensor/tensor.h"

namespace plait {

/// Defined for the C++ types that have a dtype and that a std::vector holds in a row.
template <class T>
constexpr DType dtype_of() = delete;
// clang-format off
template <> constexpr DType dtype_of<uint8_t>() { return DType::kUInt8; }
template <> constexpr DType dtype_of<int8_t>() { return DType::kInt8; }
template <> constexpr DType dtype_of<int16_t>() { return DType::kInt16; }
template <> constexpr DType dtype_of<int32_t>() { return DType::kInt32; }
template <> constexpr DType dtype_of<int64_t>() { return DType::kInt64; }
template <> constexpr DType dtype_of<float>() { return DType::kFloat32; }
template <> constexpr DType dtype_of<double>() { return DType::kFloat64; }
// clang-format on

/// A local tensor on the CPU, with a copy of `bytes` in row-major order.
Tensor from_bytes(Worker& worker, std::span<const std::byte> bytes, DType dtype, const Dims& shape);

/// The whole value of `tensor`, cast to `dtype`, in row-major order. For a global tensor all ranks
/// of the job call it.
void to_bytes(const Tensor& tensor, DType dtype, std::span<std::byte> bytes);

template <class T>
Tensor from_vector(Worker& worker, const std::vector<T>& values, const Dims& shape) {
  return from_bytes(worker, std::as_bytes(std::span(values)), dtype_of<T>(), shape);
}

template <class T>
std::vector<T> to_vector(const Tensor& tensor) {
  std::vector<T> values(tensor.shape().product());
  to_bytes(tensor, dtype_of<T>(), std::as_writable_bytes(std::span(values)));
  return values;
}

}  // namespace plait
