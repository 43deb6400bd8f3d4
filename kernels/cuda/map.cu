// Elementwise functions. A kernel holds them all and branches to one, which all its threads do
// alike. That costs less than the wait for memory, and compiles a hundred times fewer kernels.

#include "kernels/cuda/elements.h"
#include "kernels/cuda/faults.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/strided.h"
#include "kernels/map_kernel.h"
#include "kernels/table.h"

namespace plait::kernels {
namespace {
#include "kernels/functions-inl.h"
}  // namespace

namespace cuda {
namespace {

/// Operand 0 is the output.
using Operands = Strided<1 + kMaxMapInputs>;

template <class T>
struct Call {
  Call(const MapKernel& function, const MapParameters& given)
      : position(function.position),
        input_count(function.input_count),
        parameters{number_as<T>(given[0]), number_as<T>(given[1])} {}

  /// Only a function that is listed for vectors takes more than one element at a time.
  template <int N>
  __device__ Pack<T, N> operator()(const Pack<T, N>& a, const Pack<T, N>& b,
                                   const Pack<T, N>& c) const {
    Pack<T, N> out{};
    int next = 0;
    list_functions(
        [&]<Domain domain, class Function>(const char*, Over<domain>, Function function) {
          constexpr bool kTakesType = std::is_same_v<T, bool> ? domain.logical
                                      : std::is_integral_v<T> ? domain.integer
                                                              : domain.floating;
          if (next++ != position) return;
          if constexpr (kTakesType && (N == 1 || domain.vector)) {
            PLAIT_UNROLL
            for (int i = 0; i < N; ++i) {
              if constexpr (kInputCount<Function, T> == 1) {
                out[i] = evaluate(function, parameters, a[i]);
              } else if constexpr (kInputCount<Function, T> == 2) {
                out[i] = evaluate(function, parameters, a[i], b[i]);
              } else {
                out[i] = evaluate(function, parameters, a[i], b[i], c[i]);
              }
            }
          }
        });
    return out;
  }

  int position, input_count;
  Parameters<T> parameters;
};

/// Any dtypes and strides. With a `fault`, the second input is an integer divisor.
template <class T>
__global__ void map_each(const __grid_constant__ Operands operands, Call<T> call,
                         std::array<DType, Walk::kMaxViews> dtypes, Fault* fault,
                         const char* complaint) {
  for (int64_t position : thread_range(operands.count)) {
    const auto at = operands[position];
    Pack<T, 1> a{load<T>(at[1], dtypes[1])}, b{}, c{};
    if (call.input_count > 1) b[0] = load<T>(at[2], dtypes[2]);
    if (call.input_count > 2) c[0] = load<T>(at[3], dtypes[3]);
    if (fault != nullptr && b[0] == 0) {
      note_fault(fault, complaint);
      b[0] = 1;
    }
    store(at[0], dtypes[0], call(a, b, c)[0]);
  }
}

/// Aligned packs of one dtype. An input whose rows repeat one element has a bit in `repeating`.
template <class S>
__global__ void map_packs(const __grid_constant__ Operands operands, Call<float> call,
                          unsigned repeating) {
  using Stored = Pack<S, kPackSize<S>>;
  for (int64_t position : thread_range(operands.count)) {
    const auto at = operands[position];
    const auto read = [&](int operand) {
      if (operand > call.input_count) return Stored{};
      if ((repeating >> operand & 1) != 0)
        return Stored::of(*reinterpret_cast<const S*>(at[operand]));
      return read_aligned<Stored>(at[operand]);
    };
    // All loads start before the first is waited for.
    const Stored a = read(1), b = read(2), c = read(3);
    const Values<S> out =
        call(a.template as<float>(), b.template as<float>(), c.template as<float>());
    write_aligned(at[0], out.template as<S>());
  }
}

bool suits_packs(const Walk& walk, std::span<const View* const> views) {
  const DType dtype = views[0]->dtype;
  if (compute_type(dtype) != DType::kFloat32) return false;
  for (int view = 0; view < std::ssize(views); ++view) {
    if (views[view]->dtype != dtype) return false;
    if (view > 0 && walk.steps()[view] == 0) continue;
    if (walk.steps()[view] != size_of(dtype) || !has_aligned_rows(walk, view, kPackBytes))
      return false;
  }
  return true;
}

/// Returns the part of the walk that is left.
template <class S>
Walk start_packs(Stream& stream, const Walk& walk, const Call<float>& call) {
  unsigned repeating = 0;
  for (int view = 1; view <= call.input_count; ++view) {
    if (walk.steps()[view] == 0) repeating |= 1U << view;
  }
  const Walk packs = in_groups(walk, kPackSize<S>);
  launch(stream, Grid::of_threads(packs.numel), map_packs<S>, packs, call, repeating);
  return after_groups(walk, kPackSize<S>);
}

}  // namespace
}  // namespace cuda

void cuda::map(Stream& stream, const MapKernel& function, std::span<const View> inputs,
               const View& out, const MapParameters& parameters) {
  PLAIT_ASSERT(std::ssize(inputs) == function.input_count);
  const DType type = function.computes_in(inputs.back().dtype);
  if (out.numel() == 0) return;
  const View* all[Walk::kMaxViews] = {&out};
  std::array<DType, Walk::kMaxViews> dtypes{out.dtype};
  for (size_t i = 0; i < inputs.size(); ++i) {
    all[i + 1] = &inputs[i];
    dtypes[i + 1] = inputs[i].dtype;
  }
  const std::span views(all, inputs.size() + 1);
  Walk walk(views);
  if (function.domain.vector && suits_packs(walk, views)) {
    const auto start = out.dtype == DType::kFloat32   ? start_packs<float>
                       : out.dtype == DType::kFloat16 ? start_packs<Float16>
                                                      : start_packs<BFloat16>;
    walk = start(stream, walk, {function, parameters});
    if (walk.numel == 0) return;
  }
  Fault* fault =
      function.domain.divides && type == DType::kInt64 ? stream.device()->fault() : nullptr;
  const auto start_each = [&]<class T>() {
    launch(stream, Grid::of_threads(walk.numel), map_each<T>, walk, Call<T>(function, parameters),
           dtypes, fault, kZeroDivisor);
  };
  if (type == DType::kBool) return start_each.operator()<bool>();
  with_compute_type(type, start_each);
}

}  // namespace plait::kernels
