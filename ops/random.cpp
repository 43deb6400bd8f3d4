#include "kernels/random.h"

#include "core/error.h"
#include "ops/draw.h"
#include "ops/overwrite.h"
#include "ops/registry.h"

namespace plait::ops {
namespace {

const Op& kUniform = define(overwriting("uniform", Accepts::kFloating, 4, [](const KernelCall& c) {
  kernels::uniform(c.stream, draw_of(c), c.number(0), c.number(1), c.out_windows[0], c.out[0]);
}));

const Op& kNormal = define(overwriting("normal", Accepts::kFloating, 4, [](const KernelCall& c) {
  kernels::normal(c.stream, draw_of(c), c.number(0), c.number(1), c.out_windows[0], c.out[0]);
}));

const Op& kIntegers = define(overwriting("randint", Accepts::kAny, 4, [](const KernelCall& c) {
  kernels::integers(c.stream, draw_of(c), c.scalars[0].as_int(), c.scalars[1].as_int(),
                    c.out_windows[0], c.out[0]);
}));

// The gradient draws the same mask again, so none is stored.
const Op& kDropout = define({
    .name = "dropout",
    .rule = {.text = "... -> ..."},
    .accepts = Accepts::kFloating,
    .scalars = 3,
    .kernel =
        [](const KernelCall& c) {
          kernels::dropout(c.stream, draw_of(c), c.number(0), c.out_windows[0], c.in[0], c.out[0]);
        },
    .gradient = [](const GradCall& g) -> Tensors {
      return {call(kDropout, {g.dy}, {}, {g.scalars.begin(), g.scalars.end()})};
    },
});

void draw_into(const Op& op, const Tensor& target, Scalar a, Scalar b, Generator* generator) {
  const auto [seed, offset] = next_draw(target, generator);
  call_into({target}, op, {target}, {}, {a, b, seed, offset});
}

}  // namespace

void uniform(const Tensor& target, double low, double high, Generator* generator) {
  if (!(low <= high)) fail("uniform_: the range from {} to {} is empty", low, high);
  draw_into(kUniform, target, low, high, generator);
}

void normal(const Tensor& target, double mean, double deviation, Generator* generator) {
  if (!(deviation >= 0)) fail("normal_: expected std >= 0, but got {}", deviation);
  draw_into(kNormal, target, mean, deviation, generator);
}

void integers(const Tensor& target, int64_t low, int64_t high, Generator* generator) {
  if (low >= high) fail("randint: expected low < high, but got {} and {}", low, high);
  draw_into(kIntegers, target, low, high, generator);
}

Tensor dropout(const Tensor& x, double p, Generator* generator) {
  if (!(p >= 0 && p <= 1)) fail<ValueError>("dropout: p must be between 0 and 1, but got {}", p);
  const auto [seed, offset] = next_draw(x, generator);
  return call(kDropout, {x}, {}, {p, seed, offset});
}

}  // namespace plait::ops
