#pragma once

#include <memory>

namespace plait {

/// Drops a reference that may be the last to a long chain of objects, each of which owns the next.
/// Their destructors pass those references here too, and then run one after another. Running one
/// inside the other would overflow the stack.
void release_iteratively(std::shared_ptr<const void> reference);

}  // namespace plait
