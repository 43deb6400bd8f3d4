// cuDNN's handle, and the calls of its older interface.

#include <cstdio>

#include "cuda/doubles/cudnn_double.h"
#include "kernels/batch_norm.h"
#include "kernels/convolution.h"

using namespace plait;
using namespace plait::doubles;

struct cudnnTensorStruct {
  View at(const void* data) const {
    require(data != nullptr && !shape.empty(), "a tensor is described and has memory");
    return View::dense(const_cast<void*>(data), dtype, shape);
  }

  DType dtype;
  Dims shape;
};

struct cudnnPoolingStruct {
  void check(const View& x, const View& y) const {
    require(x.dtype == y.dtype && x.shape.slice(0, 2) == y.shape.slice(0, 2), "x and y are alike");
    for (int axis = 0; axis < 2; ++axis) {
      const kernels::Slide& slide = slides[axis];
      require(y.shape[2 + axis] ==
                  1 + (x.shape[2 + axis] + 2 * slide.padding - slide.size) / slide.stride,
              "y has the size that cudnnGetPooling2dForwardOutputDim gives");
    }
  }

  kernels::Slides slides;
  bool counts_padding;
};

namespace {

/// Starts out = alpha * result + beta * out, where `compute` writes a float64 result.
void start_blend(cudnnHandle_t handle, const char* name, const void* alpha, const void* beta,
                 const View& out, const std::function<void(const View&)>& compute) {
  require(out.dtype != DType::kBFloat16, "the manual lists no bfloat16 here");
  const bool is_double = out.dtype == DType::kFloat64;
  start(handle, name, [=, alpha = factor_at(alpha, is_double), beta = factor_at(beta, is_double)] {
    const Value result(DType::kFloat64, out.shape);
    compute(result);
    blend_into(out, alpha, result, beta, out);
  });
}

template <class T>
cudnnStatus_t make(T** object) {
  *object = new T();
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy(T* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_NOT_SUPPORTED ? "CUDNN_STATUS_NOT_SUPPORTED"
                                              : "CUDNN_STATUS_BAD_PARAM";
}

void cudnnGetLastErrorString(char* message, size_t room) {
  std::snprintf(message, room, "%s", last_cudnn_error.c_str());
  last_cudnn_error.clear();
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return make(handle); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) { return make(tensor); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return destroy(tensor);
}
cudnnStatus_t cudnnCreatePoolingDescriptor(cudnnPoolingDescriptor_t* pooling) {
  return make(pooling);
}
cudnnStatus_t cudnnDestroyPoolingDescriptor(cudnnPoolingDescriptor_t pooling) {
  return destroy(pooling);
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return status_of([&] {
    require(format == CUDNN_TENSOR_NCHW && std::min({n, c, h, w}) > 0, "sizes are positive");
    *tensor = {dtype_of(type), {n, c, h, w}};
  });
}

cudnnStatus_t cudnnSetPooling2dDescriptor(cudnnPoolingDescriptor_t pooling, cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t /*nan*/, int height, int width,
                                          int vertical_padding, int horizontal_padding,
                                          int vertical_stride, int horizontal_stride) {
  return status_of([&] {
    const bool counts_padding = mode == CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
    require(counts_padding || mode == CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING, "an average");
    require(std::min({height, width, vertical_stride, horizontal_stride}) > 0, "positive windows");
    *pooling = {{{{height, vertical_stride, vertical_padding},
                  {width, horizontal_stride, horizontal_padding}}},
                counts_padding};
  });
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                  const void* alpha, cudnnTensorDescriptor_t x_tensor,
                                  const void* x_data, const void* beta,
                                  cudnnTensorDescriptor_t y_tensor, void* y_data) {
  return status_of([&] {
    const View x = x_tensor->at(x_data), y = y_tensor->at(y_data);
    pooling->check(x, y);
    const kernels::Pooling windows{pooling->slides, 0, pooling->counts_padding};
    start_blend(handle, "cudnnPoolingForward", alpha, beta, y, [=](const View& result) {
      kernels::average_pool(at_once(), windows, Value(x), result);
    });
  });
}

cudnnStatus_t cudnnPoolingBackward(cudnnHandle_t handle, cudnnPoolingDescriptor_t pooling,
                                   const void* alpha, cudnnTensorDescriptor_t y_tensor,
                                   const void* /*y_data*/, cudnnTensorDescriptor_t dy_tensor,
                                   const void* dy_data, cudnnTensorDescriptor_t x_tensor,
                                   const void* /*x_data*/, const void* beta,
                                   cudnnTensorDescriptor_t dx_tensor, void* dx_data) {
  return status_of([&] {
    const View dy = dy_tensor->at(dy_data), dx = dx_tensor->at(dx_data);
    require(y_tensor->shape == dy.shape && x_tensor->shape == dx.shape,
            "gradients are like values");
    pooling->check(dx, dy);
    const kernels::Pooling windows{pooling->slides, 0, pooling->counts_padding};
    start_blend(handle, "cudnnPoolingBackward", alpha, beta, dx, [=](const View& result) {
      kernels::average_pool_grad(at_once(), windows, Value(dy), result);
    });
  });
}

cudnnStatus_t cudnnBatchNormalizationForwardInference(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, const void* alpha, const void* beta,
    cudnnTensorDescriptor_t x_tensor, const void* x_data, cudnnTensorDescriptor_t y_tensor,
    void* y_data, cudnnTensorDescriptor_t vectors, const void* weight, const void* bias,
    const void* mean, const void* variance, double epsilon) {
  return status_of([&] {
    const View x = x_tensor->at(x_data), y = y_tensor->at(y_data);
    require(x.shape == y.shape && x.dtype == y.dtype, "x and y are alike");
    require(mode == CUDNN_BATCHNORM_SPATIAL && vectors->shape == Dims{1, x.shape[1], 1, 1} &&
                vectors->dtype == statistics_type(x.dtype),
            "the vectors are as cudnnDeriveBNTensorDescriptor makes them");
    require(epsilon >= CUDNN_BN_MIN_EPSILON, "epsilon is not too small");
    const auto vector = [&](const void* data) {
      return View::dense(vectors->at(data).data, vectors->dtype, {x.shape[1]});
    };
    const std::array given{vector(mean), vector(variance), vector(weight), vector(bias)};
    start_blend(
        handle, "cudnnBatchNormalizationForwardInference", alpha, beta, y, [=](const View& result) {
          kernels::batch_norm(at_once(), Value(x), {Value(given[0]), Value(given[1]), epsilon},
                              Value(given[2]), Value(given[3]), result);
        });
  });
}
