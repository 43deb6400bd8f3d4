#include "kernels/optimizer.h"

#include <cmath>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/loop.h"
#include "kernels/cpu/simd.h"

namespace plait::kernels {
namespace {

/// Calls `update(rows, count)` on dense runs of T. The last view is the gradient, and the others
/// are written back if they had to be copied.
template <class T, class Update>
void update_in_place(std::span<const View* const> views, const Update& update) {
  const Loop loop(views);
  const int view_count = static_cast<int>(views.size());
  loop.run([&](const Loop::Pointers& at, int64_t count) {
    alignas(64) T buffers[Loop::kMaxViews][kChunk];
    for (int64_t first = 0; first < count; first += kChunk) {
      const int64_t size = std::min(kChunk, count - first);
      T* rows[Loop::kMaxViews] = {};
      for (int i = 0; i < view_count; ++i) {
        const int64_t step = loop.steps()[i];
        const bool ready = views[i]->dtype == kDTypeOf<T> && step == sizeof(T);
        rows[i] = ready ? reinterpret_cast<T*>(at[i]) + first : buffers[i];
        if (!ready)
          convert({at[i] + first * step, views[i]->dtype, step}, {rows[i], kDTypeOf<T>}, size);
      }
      update(rows, size);
      for (int i = 0; i < view_count - 1; ++i) {
        if (rows[i] != buffers[i]) continue;
        const int64_t step = loop.steps()[i];
        convert({rows[i], kDTypeOf<T>}, {at[i] + first * step, views[i]->dtype, step}, size);
      }
    }
  });
}

template <class T>
AdamStep<T> constants(const AdamOptions& o) {
  const auto step = static_cast<double>(o.step);
  return {.parameter_decay = T(o.decoupled ? 1 - o.lr * o.weight_decay : 1),
          .grad_decay = T(o.decoupled ? 0 : o.weight_decay),
          .average_rate = T(1 - o.beta1),
          .beta2 = T(o.beta2),
          .square_rate = T(1 - o.beta2),
          .root_correction = T(1 / std::sqrt(1 - std::pow(o.beta2, step))),
          .epsilon = T(o.epsilon),
          .rate = T(o.lr / (1 - std::pow(o.beta1, step)))};
}

}  // namespace

void adam(Stream& stream, const AdamOptions& options, const View& grad, const View& parameter,
          const View& average, const View& square_average) {
  stream.run([=] {
    with_floating_type(parameter.dtype, [&]<class T>() {
      const AdamStep<T> step = constants<T>(options);
      const auto update = simd().of<T>().adam;
      const View* views[] = {&parameter, &average, &square_average, &grad};
      update_in_place<T>(views, [&](T* const* rows, int64_t count) {
        update(step, rows[3], rows[0], rows[1], rows[2], count);
      });
    });
  });
}

void sgd(Stream& stream, const SgdOptions& options, const View& grad, const View& parameter,
         const std::optional<View>& velocity) {
  stream.run([=] {
    with_floating_type(parameter.dtype, [&]<class T>() {
      const SgdStep<T> step{T(options.lr),           T(options.momentum), T(1 - options.dampening),
                            T(options.weight_decay), options.nesterov,    options.first_step};
      const auto update = simd().of<T>().sgd;
      const View* views[] = {&parameter, velocity ? &*velocity : &grad, &grad};
      const size_t used = velocity ? 3 : 2;
      update_in_place<T>(std::span(views, used), [&](T* const* rows, int64_t count) {
        update(step, rows[used - 1], rows[0], velocity ? rows[1] : nullptr, count);
      });
    });
  });
}

}  // namespace plait::kernels
