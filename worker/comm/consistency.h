#pragma once

#include "worker/tensor/tensor.h"

namespace plait {

/// A handshake of all ranks. Throws a ConsistencyError on every one of them, with a table of who
/// holds what, unless they all hold the same global tensor. The job stays usable.
void check_meta_consistency(const Tensor& tensor);

/// The same for the result of `op`, comparing the contents of broadcast replicas too.
void check_op_result(const char* op, const Tensor& tensor);

/// A digest of this rank's region.
Digest content_digest(const Tensor& tensor);

/// The tensor's id as one number, equal on all ranks, those outside the placement too.
uint64_t global_id(const Tensor& tensor);

}  // namespace plait
