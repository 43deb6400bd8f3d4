#pragma once

// The interpreter and a graph call an optimizer's kernel for one parameter at a time. On a GPU,
// that would cost more in launches than in arithmetic.

#include <functional>

#include "kernels/optimizer.h"

namespace plait::kernels {

/// Calls `body`. The updates that it gives to a GPU's `stream` one after another share launches.
void join_updates(Stream& stream, const std::function<void()>& body);

/// `adam` or `sgd` of one parameter, which may wait for others within `join_updates`.
void update(Stream& stream, const AdamUpdate& one);
void update(Stream& stream, const SgdUpdate& one);

}  // namespace plait::kernels
