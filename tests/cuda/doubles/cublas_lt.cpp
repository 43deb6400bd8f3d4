#include <cublasLt.h>

#include <map>

#include "cuda/doubles/libraries.h"
#include "kernels/product.h"

namespace plait::doubles {
namespace {

constexpr size_t kProductWorkspace = 1024;

/// The attributes that the double knows, with their defaults and their sizes in bytes.
class Attributes {
 public:
  struct Attribute {
    int64_t value;
    size_t size;
  };

  explicit Attributes(std::map<int, Attribute> known) : known_(std::move(known)) {}

  cublasStatus_t set(int name, const void* value, size_t size) {
    const auto found = known_.find(name);
    if (found == known_.end() || found->second.size != size) return CUBLAS_STATUS_INVALID_VALUE;
    found->second.value = 0;
    std::memcpy(&found->second.value, value, size);
    return CUBLAS_STATUS_SUCCESS;
  }
  int64_t operator[](int name) const { return known_.at(name).value; }

 private:
  std::map<int, Attribute> known_;
};

struct Layout {
  /// Column-major matrices, as [batch, row, column].
  View view(const void* data, bool transposed = false) const {
    const View x{static_cast<std::byte*>(const_cast<void*>(data)),
                 dtype,
                 {more[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT], rows, columns},
                 {more[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET], 1, leading}};
    return transposed ? x.permuted({0, 2, 1}) : x;
  }

  DType dtype;
  int64_t rows, columns, leading;
  Attributes more{{{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {1, 4}},
                   {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {0, 8}}}};
};

struct Operation {
  bool has_bias() const { return more[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS; }

  bool is_double;
  Attributes more{{{CUBLASLT_MATMUL_DESC_TRANSA, {CUBLAS_OP_N, 4}},
                   {CUBLASLT_MATMUL_DESC_TRANSB, {CUBLAS_OP_N, 4}},
                   {CUBLASLT_MATMUL_DESC_EPILOGUE, {CUBLASLT_EPILOGUE_DEFAULT, 4}},
                   {CUBLASLT_MATMUL_DESC_BIAS_POINTER, {0, 8}}}};
};

template <class T>
T& as(const void* opaque) {
  return *static_cast<T*>(const_cast<void*>(opaque));
}

template <class T, class Opaque>
cublasStatus_t make(Opaque** out, T value) {
  *out = reinterpret_cast<Opaque*>(new T(std::move(value)));
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(void* opaque) {
  delete static_cast<T*>(opaque);
  return CUBLAS_STATUS_SUCCESS;
}

/// D = op(A) op(B) + C
struct Problem {
  Problem(const Operation& operation, std::array<const void*, 4> layouts,
          std::array<const void*, 4> data)
      : a(as<Layout>(layouts[0])
              .view(data[0], operation.more[CUBLASLT_MATMUL_DESC_TRANSA] != CUBLAS_OP_N)),
        b(as<Layout>(layouts[1])
              .view(data[1], operation.more[CUBLASLT_MATMUL_DESC_TRANSB] != CUBLAS_OP_N)),
        c(as<Layout>(layouts[2]).view(data[2])),
        d(as<Layout>(layouts[3]).view(data[3])) {}

  cublasStatus_t check(const Operation& operation) const {
    if (a.shape != d.shape.with(2, b.shape[1]) || b.shape != d.shape.with(1, a.shape[2]) ||
        c.shape != d.shape) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool types_fit = a.dtype == b.dtype && c.dtype == d.dtype &&
                           (d.dtype == a.dtype || d.dtype == statistics_type(a.dtype)) &&
                           operation.is_double == (a.dtype == DType::kFloat64);
    // The real library has gaps too. This one has the tests meet the way around them.
    const bool is_gap = operation.has_bias() && d.shape[2] == 1;
    return types_fit && !is_gap ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  }

  View a, b, c, d;
};

}  // namespace
}  // namespace plait::doubles

using namespace plait;
using namespace plait::doubles;

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "another status";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return make(handle, 0); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  const std::map<cudaDataType, DType> dtypes{{CUDA_R_16F, DType::kFloat16},
                                             {CUDA_R_16BF, DType::kBFloat16},
                                             {CUDA_R_32F, DType::kFloat32},
                                             {CUDA_R_64F, DType::kFloat64}};
  const auto height = static_cast<int64_t>(rows), width = static_cast<int64_t>(columns);
  if (!dtypes.contains(type) || height < 1 || width < 1 || leading < height)
    return CUBLAS_STATUS_INVALID_VALUE;
  return make(layout, Layout{dtypes.at(type), height, width, leading});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t size) {
  return as<Layout>(layout).more.set(name, value, size);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

// Every other compute type, such as TF32's, loses precision, so plait may not ask for it.
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  const bool is_double = compute == CUBLAS_COMPUTE_64F && scale == CUDA_R_64F;
  if (!is_double && (compute != CUBLAS_COMPUTE_32F || scale != CUDA_R_32F))
    return CUBLAS_STATUS_INVALID_VALUE;
  return make(operation, Operation{is_double});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t size) {
  return as<Operation>(operation).more.set(name, value, size);
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return make(
      preference,
      Attributes({{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {0, 8}},
                  {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {CUBLASLT_REDUCTION_SCHEME_MASK, 4}},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, {256, 4}},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, {256, 4}},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, {256, 4}},
                  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, {256, 4}}}));
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t size) {
  return as<Attributes>(preference).set(name, value, size);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Attributes>(preference);
}

// The algorithm remembers the alignments that it was promised, and the workspace that it needs.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  count("cublasLtMatmulAlgoGetHeuristic");
  const Attributes& wishes = as<Attributes>(preference);
  const bool may_round_parts = (wishes[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] &
                                ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0;
  if (wanted < 1 || may_round_parts) return CUBLAS_STATUS_INVALID_VALUE;
  const Operation& asked = as<Operation>(operation);
  const cublasStatus_t status = Problem(asked, {a, b, c, d}, {}).check(asked);
  *found = status == CUBLAS_STATUS_SUCCESS ? 1 : 0;
  results[0] = {.workspaceSize = std::min<size_t>(kProductWorkspace,
                                                  wishes[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]),
                .state = status};
  for (int i = 0; i < 4; ++i)
    results[0].algo.data[i] = wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i];
  results[0].algo.data[4] = results[0].workspaceSize;
  return status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  if (libraries_decline) return CUBLAS_STATUS_NOT_SUPPORTED;
  const Operation& asked = as<Operation>(operation);
  const std::array<const void*, 4> data{a, b, c, d};
  const Problem p(asked, {a_layout, b_layout, c_layout, d_layout}, data);
  if (const cublasStatus_t status = p.check(asked); status != CUBLAS_STATUS_SUCCESS) return status;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the attribute is a pointer
  auto* const bias = reinterpret_cast<std::byte*>(asked.more[CUBLASLT_MATMUL_DESC_BIAS_POINTER]);
  const size_t needed = algorithm->data[4];
  bool is_valid = workspace_size >= needed && is_aligned(workspace, 256) &&
                  asked.has_bias() == (bias != nullptr) && is_aligned(bias, algorithm->data[3]);
  const std::array matrices{&p.a, &p.b, &p.c, &p.d};
  for (int i = 0; i < 4; ++i) {
    const View& x = *matrices[i];
    const int64_t batch_step = x.shape[0] > 1 ? x.strides[0] * size_of(x.dtype) : 0;
    is_valid &= data[i] != nullptr && is_aligned(data[i], algorithm->data[i]) &&
                batch_step % algorithm->data[i] == 0;
  }
  if (!is_valid) return CUBLAS_STATUS_INVALID_VALUE;

  count("cublasLtMatmul");
  if (((p.a.strides[1] * p.a.strides[2]) | (p.b.strides[1] * p.b.strides[2]) | p.d.strides[2]) *
          size_of(p.a.dtype) % 16 ==
      0) {
    count("cublasLtMatmul with aligned lines");
  }
  enqueue(stream,
          [=, alpha = factor_at(alpha, asked.is_double), beta = factor_at(beta, asked.is_double)] {
            if (needed > 0) std::memset(workspace, 0xff, needed);
            const Value product(DType::kFloat64, p.d.shape), sum(DType::kFloat64, p.d.shape);
            kernels::matmul(at_once(), Value(p.a), Value(p.b), product);
            blend_into(sum, alpha, product, beta, p.c);
            const View column = View::dense(bias, p.d.dtype, {p.d.shape[1], 1});
            blend_into(p.d, 1, sum, bias == nullptr ? 0 : 1, column);
          });
  return CUBLAS_STATUS_SUCCESS;
}
