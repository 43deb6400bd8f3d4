#pragma once

#include "ops/functions.h"

namespace plait::ops {

/// An op that gives a tensor new values without reading the old ones. A partial tensor gets them
/// on its first rank, and zeros elsewhere.
inline Op overwriting(const char* name, Accepts accepts, int scalars,
                      void (*kernel)(const KernelCall&)) {
  return {
      .name = name,
      .rule = {.text = "... -> ...", .linear = kAll, .meta_only = kAll},
      .accepts = accepts,
      .scalars = scalars,
      .kernel = kernel,
      .works_in_place = true,
      .gradient = [](const GradCall& g) -> Tensors {
        return {zeros_like(g.dy.worker(), g.input_metas[0])};
      },
  };
}

}  // namespace plait::ops
