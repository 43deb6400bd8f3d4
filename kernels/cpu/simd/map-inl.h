// The vector forms of the elementwise functions.

#include "kernels/functions-inl.h"

template <class Function>
void vector_row(const void* const* inputs, void* out, int64_t count, const Scalar* scalars) {
  constexpr int kCount = kInputCount<Function, Floats>;
  const Parameters<Floats> p{Floats(scalars[0].as_double()), Floats(scalars[1].as_double())};
  const auto* a = static_cast<const float*>(inputs[0]);
  const auto* b = static_cast<const float*>(inputs[kCount > 1 ? 1 : 0]);
  const auto* c = static_cast<const float*>(inputs[kCount - 1]);
  auto* results = static_cast<float*>(out);
  each_pack<float>(0, count, [&](auto at) {
    if constexpr (kCount == 1) {
      at.store(results, evaluate(Function(), p, at.load(a)));
    } else if constexpr (kCount == 2) {
      at.store(results, evaluate(Function(), p, at.load(a), at.load(b)));
    } else {
      at.store(results, evaluate(Function(), p, at.load(a), at.load(b), at.load(c)));
    }
  });
}

inline std::array<MapRow, kMaxMapFunctions> vector_rows() {
  std::array<MapRow, kMaxMapFunctions> rows{};
  int position = 0;
  list_functions([&]<Domain domain, class Function>(const char*, Over<domain>, Function) {
    if constexpr (domain.vector) rows.at(position) = vector_row<Function>;
    ++position;
  });
  return rows;
}
