// The optimizers' updates.

#include "kernels/updates-inl.h"

template <class T>
void adam_row(const AdamStep<T>& given, const T* grad, T* parameter, T* average, T* square_average,
              int64_t count) {
  using P = Pack<T>;
  const AdamStep<T> step = given;  // a copy, which the stores below cannot alias
  each_pack<T>(0, count, [&](auto at) {
    P value = at.load(parameter), first = at.load(average), second = at.load(square_average);
    adam_update(step, at.load(grad), value, first, second);
    at.store(average, first);
    at.store(square_average, second);
    at.store(parameter, value);
  });
}

template <class T>
void sgd_row(const SgdStep<T>& given, const T* grad, T* parameter, T* velocity, int64_t count) {
  using P = Pack<T>;
  const SgdStep<T> step = given;
  each_pack<T>(0, count, [&](auto at) {
    const bool has_velocity = velocity != nullptr;
    P value = at.load(parameter), speed = has_velocity ? at.load(velocity) : P(0);
    sgd_update(step, has_velocity, at.load(grad), value, speed);
    if (has_velocity) at.store(velocity, speed);
    at.store(parameter, value);
  });
}
