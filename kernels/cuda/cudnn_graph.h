#pragma once

// cuDNN's graph interface: operations on tensors, for which it finds an engine. It needs no GPU
// until a compiled graph is run.

#include <cudnn.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/error.h"
#include "core/view.h"
#include "kernels/cuda/cudnn.h"

namespace plait::kernels::cuda::cudnn {

/// cuDNN has no kernel for this, which another way may still compute.
struct Declined : Error {
  using Error::Error;
};

/// Throws Declined, or an Error for any other failure, with cuDNN's reason.
void check(cudnnStatus_t status);

cudnnDataType_t data_type(DType dtype);

/// Copies share the object.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return object_.get(); }
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                  const void* values);
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, 1, &value);
  }
  Descriptor& set(cudnnBackendAttributeName_t name, const Dims& values);
  Descriptor& set(cudnnBackendAttributeName_t name, std::span<const Descriptor> parts);
  Descriptor& set(cudnnBackendAttributeName_t name, const Descriptor& part) {
    return set(name, {&part, 1});
  }
  Descriptor& finalize();

  /// Reads at most `room` values, and returns how many there are.
  int64_t read(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room,
               void* values) const;

 private:
  std::shared_ptr<void> object_;
  /// cuDNN does not promise to copy them.
  std::vector<Descriptor> parts_;
};

/// A tensor of a graph.
struct Node {
  Descriptor descriptor;
  Dims shape, strides;
};

class Graph {
 public:
  /// The next operand: memory that is aligned to 16 bytes, or a float on the host.
  Node operand(const View& view);
  Node number();
  /// A value that stays inside the kernel. It is dense unless it has `strides`.
  Node inner(const Dims& shape, cudnnDataType_t type = CUDNN_DATA_FLOAT, const Dims& strides = {});

  // Each of these returns `out`.
  Node matmul(const Node& a, const Node& b, const Node& out);
  Node pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Node> inputs, const Node& out,
                 cudnnDataType_t precision = CUDNN_DATA_FLOAT);
  /// Each element's index along `axis`.
  Node index(const Node& x, int64_t axis, const Node& out);
  /// Along the axes where `out` has size 1.
  Node reduce(cudnnReduceTensorOp_t reduction, const Node& x, const Node& out);
  /// The memory of `x` under the shape and strides of `out`.
  Node reshape(const Node& x, const Node& out);

  /// Writes the one of the three tensors that `pass` names, or adds to it.
  void convolution(Pass pass, const Slides& slides, const Node& x, const Node& weight,
                   const Node& y, DType precision, bool accumulates);

  std::span<const Descriptor> operations() const { return operations_; }

 private:
  Node tensor(const Dims& shape, const Dims& strides, cudnnDataType_t type, int64_t id,
              bool is_inner, bool is_on_host);
  Node apply(Descriptor function, std::initializer_list<Node> inputs, const Node& out);

  std::vector<Descriptor> operations_;
  int64_t operands_ = 0, inner_values_ = 0;
};

/// What a graph is compiled for: the GPU of a handle, or one that is only described.
struct Target {
  cudnnHandle_t handle = nullptr;
  std::optional<Descriptor> properties;
};

/// Offers `adopt` the engines that repeat exactly and keep the precision of operands of `dtype`,
/// the likely fastest first, until it takes one. Throws Declined if it takes none.
void find_engine(const Target& target, const Graph& graph, DType dtype,
                 const std::function<bool(const Descriptor&)>& adopt);

class CompiledGraph {
 public:
  /// Throws Declined if no engine will do.
  CompiledGraph(cudnnHandle_t handle, const Graph& graph, DType dtype, int64_t most_workspace);

  int64_t workspace() const { return workspace_; }
  /// `operands` are in the order in which the graph was given them.
  void run(cudnnHandle_t handle, std::span<void* const> operands, void* workspace) const;

 private:
  Descriptor execution_plan_;
  int64_t workspace_ = 0;
};

}  // namespace plait::kernels::cuda::cudnn
