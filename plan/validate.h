#pragma once

// Checks that share no code with the compiler. Each throws an Error that says what is wrong.

#include "plan/plan.h"

namespace plait::plan {

/// No access leaves its buffer or its buffer's lifetime, and no two live buffers overlap.
void validate_memory(const Fragment& fragment);

/// Each index in its scalars and updates leads somewhere, and no expression reads a later one.
void validate_scalars(const Plan& plan);

/// One message of a transfer. A rank's messages with one `round` make progress together.
struct Message {
  int64_t round;
  int32_t peer;
  int32_t is_send;
  int64_t nbytes;
};

/// Each send has its receive, and no order of them deadlocks, even if nothing is buffered.
/// `messages[i]` are those of `ranks[i]`, in order.
void validate_messages(std::span<const int> ranks, std::span<const std::vector<Message>> messages);

}  // namespace plait::plan
