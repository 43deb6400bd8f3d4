#include "kernels/cuda/cudnn_graph.h"

#include <numeric>

namespace plait::kernels::cuda::cudnn {
namespace {

/// Operands count from 1, and the values inside a graph from here.
constexpr int64_t kFirstInnerId = 1000;

bool keeps_promises(const Descriptor& configuration, DType dtype) {
  const Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t object = engine.get();
  configuration.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &object);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                           std::ssize(notes), notes.data()));
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           // For float32, tensor cores mean TF32.
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && dtype == DType::kFloat32);
  });
}

/// Configurations of engines, the likely fastest first.
std::vector<Descriptor> proposals(const Target& target, const Descriptor& graph,
                                  cudnnBackendHeurMode_t mode) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (target.properties) heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *target.properties);
  const auto read = [&](int64_t room, void* objects) {
    return heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room,
                           objects);
  };
  heuristics.finalize();
  std::vector<Descriptor> configurations;
  std::vector<cudnnBackendDescriptor_t> objects(read(0, nullptr));
  if (objects.empty()) return configurations;
  for (auto& object : objects) {
    object = configurations.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
  }
  const int64_t count = std::min(read(std::ssize(objects), objects.data()), std::ssize(objects));
  configurations.erase(configurations.begin() + count, configurations.end());
  return configurations;
}

}  // namespace

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char reason[512] = {};
  cudnnGetLastErrorString(reason, sizeof(reason) - 1);
  const std::string message = text("cuDNN: {} {}", cudnnGetErrorString(status), reason);
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) throw Declined(message);
  throw Error(message);
}

cudnnDataType_t data_type(DType dtype) {
  if (dtype == DType::kFloat16) return CUDNN_DATA_HALF;
  if (dtype == DType::kBFloat16) return CUDNN_DATA_BFLOAT16;
  return dtype == DType::kFloat32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t made = nullptr;
  check(cudnnBackendCreateDescriptor(type, &made));
  object_.reset(made, cudnnBackendDestroyDescriptor);
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                            int64_t count, const void* values) {
  check(cudnnBackendSetAttribute(get(), name, type, count, values));
  return *this;
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const Dims& values) {
  return set(name, CUDNN_TYPE_INT64, values.size(), values.begin());
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, std::span<const Descriptor> parts) {
  std::vector<cudnnBackendDescriptor_t> objects;
  for (const Descriptor& part : parts) objects.push_back(parts_.emplace_back(part).get());
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(objects), objects.data());
}

Descriptor& Descriptor::finalize() {
  check(cudnnBackendFinalize(get()));
  return *this;
}

int64_t Descriptor::read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                         int64_t room, void* values) const {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(get(), name, type, room, &count, values));
  return count;
}

Node Graph::tensor(const Dims& shape, const Dims& strides, cudnnDataType_t type, int64_t id,
                   bool is_inner, bool is_on_host) {
  Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, {id})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {16})
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_inner)
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, is_on_host);
  return {tensor.finalize(), shape, strides};
}

Node Graph::operand(const View& view) {
  return tensor(view.shape, view.strides, data_type(view.dtype), ++operands_, false, false);
}

Node Graph::number() {
  return tensor({1, 1, 1, 1}, {1, 1, 1, 1}, CUDNN_DATA_FLOAT, ++operands_, false, true);
}

Node Graph::inner(const Dims& shape, cudnnDataType_t type, const Dims& strides) {
  return tensor(shape, strides.empty() ? contiguous_strides(shape) : strides, type,
                kFirstInnerId + inner_values_++, true, false);
}

Node Graph::matmul(const Node& a, const Node& b, const Node& out) {
  Descriptor function(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  function.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
  operations_.emplace_back(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor)
      .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor)
      .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.descriptor)
      .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, function.finalize())
      .finalize();
  return out;
}

Node Graph::apply(Descriptor function, std::initializer_list<Node> inputs, const Node& out) {
  constexpr cudnnBackendAttributeName_t kPorts[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
  Descriptor& operation = operations_.emplace_back(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize());
  const auto* port = kPorts;
  for (const Node& input : inputs) operation.set(*port++, input.descriptor);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.descriptor)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT, 1.0F)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, 1.0F)
      .finalize();
  return out;
}

Node Graph::pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Node> inputs,
                      const Node& out, cudnnDataType_t precision) {
  return apply(Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
                   .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
                   .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, precision),
               inputs, out);
}

Node Graph::index(const Node& x, int64_t axis, const Node& out) {
  return apply(
      Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
          .set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, CUDNN_POINTWISE_GEN_INDEX)
          .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_POINTWISE_AXIS, {axis}),
      {x}, out);
}

Node Graph::reduce(cudnnReduceTensorOp_t reduction, const Node& x, const Node& out) {
  Descriptor function(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
  function.set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, reduction);
  operations_.emplace_back(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, function.finalize())
      .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor)
      .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.descriptor)
      .finalize();
  return out;
}

Node Graph::reshape(const Node& x, const Node& out) {
  operations_.emplace_back(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor)
      .set(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.descriptor)
      .finalize();
  return out;
}

void Graph::convolution(Pass pass, const Slides& slides, const Node& x, const Node& weight,
                        const Node& y, DType precision, bool accumulates) {
  struct Ports {
    cudnnBackendDescriptorType_t operation;
    cudnnBackendAttributeName_t x, weight, y, function, alpha, beta;
  };
#define PLAIT_PORTS(operation, prefix, x, weight, y)                                         \
  Ports {                                                                                    \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##operation##_DESCRIPTOR, prefix##x, prefix##weight, \
        prefix##y, prefix##CONV_DESC, prefix##ALPHA, prefix##BETA                            \
  }
  constexpr Ports kPorts[] = {
      PLAIT_PORTS(FORWARD, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_, X, W, Y),
      PLAIT_PORTS(BACKWARD_DATA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_, DX, W, DY),
      PLAIT_PORTS(BACKWARD_FILTER, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_, X, DW, DY)};
#undef PLAIT_PORTS
  const Ports& ports = kPorts[static_cast<int>(pass)];
  const auto& [down, across] = slides;
  // The groups follow from the channels of x and of the weight.
  Descriptor function(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  function.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(precision))
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {down.padding, across.padding})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {down.padding, across.padding})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, {down.dilation, across.dilation})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {down.stride, across.stride});
  Descriptor& operation = operations_.emplace_back(ports.operation);
  operation.set(ports.x, x.descriptor)
      .set(ports.weight, weight.descriptor)
      .set(ports.y, y.descriptor)
      .set(ports.function, function.finalize());
  const auto set_factor = [&](cudnnBackendAttributeName_t name, float value) {
    if (precision == DType::kFloat64) return operation.set(name, CUDNN_TYPE_DOUBLE, double{value});
    return operation.set(name, CUDNN_TYPE_FLOAT, value);
  };
  set_factor(ports.alpha, 1);
  set_factor(ports.beta, accumulates ? 1 : 0);
  operation.finalize();
}

void find_engine(const Target& target, const Graph& graph, DType dtype,
                 const std::function<bool(const Descriptor&)>& adopt) {
  Descriptor operations(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  operations.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, graph.operations());
  if (target.handle != nullptr) {
    operations.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, target.handle);
  }
  operations.finalize();
  std::string reason = "cuDNN has no deterministic engine of full precision that fits in memory";
  // A proposal may fail in any way, such as in its compiler, while a later one works.
  const auto attempt = [&](const auto& body) {
    try {
      return body();
    } catch (const Error& error) {
      reason = error.what();
      return false;
    }
  };
  const auto works = [&](const Descriptor& engine) {
    return attempt([&] { return keeps_promises(engine, dtype) && adopt(engine); });
  };
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    if (attempt([&] { return std::ranges::any_of(proposals(target, operations, mode), works); }))
      return;
  }
  throw Declined(reason);
}

CompiledGraph::CompiledGraph(cudnnHandle_t handle, const Graph& graph, DType dtype,
                             int64_t most_workspace)
    : execution_plan_(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
  find_engine({handle}, graph, dtype, [&](const Descriptor& engine) {
    execution_plan_ = Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    execution_plan_.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine).finalize();
    execution_plan_.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                         &workspace_);
    return workspace_ <= most_workspace;
  });
}

void CompiledGraph::run(cudnnHandle_t handle, std::span<void* const> operands,
                        void* workspace) const {
  std::vector<int64_t> ids(operands.size());
  std::iota(ids.begin(), ids.end(), 1);
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, std::ssize(ids),
           operands.data())
      .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, std::ssize(ids), ids.data())
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
      .finalize();
  check(cudnnBackendExecute(handle, execution_plan_.get(), pack.get()));
}

}  // namespace plait::kernels::cuda::cudnn
