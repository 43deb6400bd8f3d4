#pragma once

#include <vector>

#include "worker/dispatch/op.h"
#include "worker/worker.h"

namespace plait::ops {

/// Adds an op to the registry. It is called as the library loads, and the registry is fixed after.
const Op& define(const Op& op);

/// A ValueError if there is none.
const Op& find(std::string_view name);

/// Sorted by name.
std::vector<const Op*> all();

/// What a Worker is made with.
BasicOps basics();

}  // namespace plait::ops
