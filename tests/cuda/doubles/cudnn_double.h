#pragma once

// What the two interfaces of the double of cuDNN share.

#include <cudnn.h>

#include <stdexcept>
#include <string>

#include "cuda/doubles/libraries.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace plait::doubles {

inline thread_local std::string last_cudnn_error;

struct Refusal {
  cudnnStatus_t status;
  const char* rule;
};

inline void require(bool holds, const char* rule, cudnnStatus_t status = CUDNN_STATUS_BAD_PARAM) {
  if (!holds) throw Refusal{status, rule};
}

template <class Body>
cudnnStatus_t status_of(const Body& body) {
  try {
    body();
    return CUDNN_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    last_cudnn_error = refusal.rule;
    return refusal.status;
  }
}

/// Starts the work of the function `name`.
inline void start(cudnnHandle_t handle, const char* name, std::function<void()> work) {
  require(!libraries_decline, "the test has it decline", CUDNN_STATUS_NOT_SUPPORTED);
  require(handle->stream != nullptr, "plait never uses the default stream");
  count(name);
  enqueue(handle->stream, std::move(work));
}

inline DType dtype_of(int64_t type) {
  if (type == CUDNN_DATA_HALF) return DType::kFloat16;
  if (type == CUDNN_DATA_BFLOAT16) return DType::kBFloat16;
  if (type == CUDNN_DATA_FLOAT) return DType::kFloat32;
  if (type == CUDNN_DATA_INT32) return DType::kInt32;
  if (type == CUDNN_DATA_BOOLEAN) return DType::kBool;
  require(type == CUDNN_DATA_DOUBLE, "a known data type");
  return DType::kFloat64;
}

}  // namespace plait::doubles
