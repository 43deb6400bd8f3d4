// Fused updates. The first inputs are the state, and the outputs are its next values.

#include "kernels/elementwise.h"
#include "kernels/joined_updates.h"
#include "ops/registry.h"

namespace plait::ops {
namespace {

/// The kernels work in place, so outputs that are not the inputs start as copies of them.
void start_from_inputs(const KernelCall& c) {
  for (size_t i = 0; i < c.out.size(); ++i) {
    if (!same_elements(c.in[i], c.out[i])) kernels::copy(c.stream, c.in[i], c.out[i]);
  }
}

const Op& update(const char* name, std::string_view rule, std::string_view types, int scalars,
                 void (*kernel)(const KernelCall&)) {
  return define({.name = name,
                 .rule = {.text = rule},
                 .types = types,
                 .accepts = Accepts::kFloating,
                 .scalars = scalars,
                 .kernel = kernel,
                 .works_in_place = true,
                 .stops_gradient = true});
}

void adam(const KernelCall& c) {
  start_from_inputs(c);
  const kernels::AdamUpdate update{{c.number(0), c.number(1), c.number(2), c.number(3), c.number(4),
                                    c.scalars[5].as_int(), c.scalars[6].as_bool()},
                                   c.in[3],
                                   c.out[0],
                                   c.out[1],
                                   c.out[2]};
  kernels::update(c.stream, update);
}

void sgd(const KernelCall& c) {
  start_from_inputs(c);
  const kernels::SgdUpdate update{{c.number(0), c.number(1), c.number(2), c.number(3),
                                   c.scalars[4].as_bool(), c.scalars[5].as_bool()},
                                  c.in.back(),
                                  c.out[0],
                                  c.out.size() > 1 ? std::optional(c.out[1]) : std::nullopt};
  kernels::update(c.stream, update);
}

// The gradient is the last input, and the scalars are the kernel's options in order.
[[maybe_unused]] const Op* const kUpdates[] = {
    &update("adam", "M..., M..., M..., M... -> M..., M..., M...", "T -> T T T", 7, adam),
    &update("sgd", "M..., M... -> M...", "T -> T", 6, sgd),
    &update("sgd_momentum", "M..., M..., M... -> M..., M...", "T -> T T", 6, sgd),
};

}  // namespace
}  // namespace plait::ops
