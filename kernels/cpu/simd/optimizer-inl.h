// The optimizers' updates.

template <class T>
void adam_row(const AdamStep<T>& given, const T* grad, T* parameter, T* average, T* square_average,
              int64_t count) {
  using P = Pack<T>;
  const AdamStep<T> step = given;  // a copy, which the stores below cannot alias
  each_pack<T>(0, count, [&](auto at) {
    const P value = at.load(parameter), old_average = at.load(average);
    P g = at.load(grad);
    if (step.grad_decay != 0) g = fma(P(step.grad_decay), value, g);
    const P first = fma(P(step.average_rate), g - old_average, old_average);
    const P second = fma(P(step.square_rate) * g, g, P(step.beta2) * at.load(square_average));
    const P spread = fma(sqrt(second), P(step.root_correction), P(step.epsilon));
    at.store(average, first);
    at.store(square_average, second);
    at.store(parameter, fma(P(-step.rate), first / spread, value * P(step.parameter_decay)));
  });
}

template <class T>
void sgd_row(const SgdStep<T>& given, const T* grad, T* parameter, T* velocity, int64_t count) {
  using P = Pack<T>;
  const SgdStep<T> step = given;
  each_pack<T>(0, count, [&](auto at) {
    const P value = at.load(parameter), momentum(step.momentum);
    P g = at.load(grad);
    if (step.weight_decay != 0) g = fma(P(step.weight_decay), value, g);
    if (velocity != nullptr) {
      const P speed =
          step.first_step ? g : fma(P(step.grad_share), g, momentum * at.load(velocity));
      at.store(velocity, speed);
      g = step.nesterov ? fma(momentum, speed, g) : speed;
    }
    at.store(parameter, fma(P(-step.lr), g, value));
  });
}
