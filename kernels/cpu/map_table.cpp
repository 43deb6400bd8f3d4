#include "kernels/cpu/map_table.h"

#include <vector>

#include "kernels/elementwise.h"
#include "kernels/function_traits.h"

namespace plait::kernels {
namespace {

#include "kernels/functions-inl.h"

template <class Function, class T, class... Inputs>
void map_each(void* out, int64_t count, const Parameters<T>& parameters, const Inputs*... inputs) {
  using Result = decltype(evaluate(Function(), parameters, *inputs...));
  static_assert(std::is_same_v<Result, T> || std::is_same_v<Result, bool>);
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Result*>(out)[i] = evaluate(Function(), parameters, inputs[i]...);
  }
}

template <class Function, class T>
void scalar_row(const void* const* inputs, void* out, int64_t count, const Scalar* scalars) {
  const auto input = [&](int i) { return static_cast<const T*>(inputs[i]); };
  const Parameters<T> parameters{number_as<T>(scalars[0]), number_as<T>(scalars[1])};
  if constexpr (kInputCount<Function, T> == 1) {
    map_each<Function>(out, count, parameters, input(0));
  } else if constexpr (kInputCount<Function, T> == 2) {
    map_each<Function>(out, count, parameters, input(0), input(1));
  } else {
    map_each<Function>(out, count, parameters, input(0), input(1), input(2));
  }
}

template <class Function, class... Inputs>
constexpr bool kGivesBool = std::is_same_v<std::invoke_result_t<Function, Inputs...>, bool>;

template <class Function, class T>
constexpr bool is_predicate() {
  if constexpr (std::is_invocable_v<Function, T>) return kGivesBool<Function, T>;
  if constexpr (std::is_invocable_v<Function, T, T>) return kGivesBool<Function, T, T>;
  return false;
}

template <Domain domain, class Function>
constexpr CpuMapKernel compile() {
  using Sample = std::conditional_t<domain.floating, double, int64_t>;
  CpuMapKernel kernel{{.domain = domain,
                       .input_count = kInputCount<Function, Sample>,
                       .is_predicate = is_predicate<Function, Sample>()}};
  if constexpr (domain.floating && !domain.vector) kernel.floats = scalar_row<Function, float>;
  if constexpr (domain.floating) kernel.doubles = scalar_row<Function, double>;
  if constexpr (domain.integer) kernel.integers = scalar_row<Function, int64_t>;
  if constexpr (domain.logical) kernel.bools = scalar_row<Function, bool>;
  return kernel;
}

[[gnu::noinline]] void append(std::vector<CpuMapKernel>& all, const char* name,
                              CpuMapKernel kernel) {
  kernel.name = name;
  kernel.position = static_cast<int>(all.size());
  PLAIT_ASSERT(kernel.position < kMaxMapFunctions);
  all.push_back(kernel);
}

std::vector<CpuMapKernel> compile_all() {
  std::vector<CpuMapKernel> all;
  list_functions([&]<Domain domain, class Function>(const char* name, Over<domain>, Function) {
    append(all, name, compile<domain, Function>());
  });
  return all;
}

}  // namespace

MapRow CpuMapKernel::row(DType type) const {
  if (type == DType::kFloat32) return floats != nullptr ? floats : simd().map_rows[position];
  if (type == DType::kFloat64) return doubles;
  return type == DType::kBool ? bools : integers;
}

const MapKernel* find_map(std::string_view name) {
  // Never destroyed: a stream's thread may still be running kernels while the process exits.
  static const auto& all = *new std::vector(compile_all());
  for (const MapKernel& kernel : all) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

const MapKernel& joining_function(Reduction reduction) {
  static const std::array functions{find_map("add"), find_map("mul"), find_map("maximum"),
                                    find_map("minimum"), find_map("logaddexp")};
  return *functions[static_cast<int>(reduction)];
}

}  // namespace plait::kernels
