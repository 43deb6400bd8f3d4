#pragma once

#include "core/view.h"

namespace plait {

/// Copies `count` elements of a strided view, from number `first` in row-major order, into dense
/// memory.
void copy_to_dense(const View& from, int64_t first, int64_t count, std::byte* to);

/// The reverse.
void copy_from_dense(const std::byte* from, const View& to, int64_t first, int64_t count);

/// Over the same range, to = reduction(base, from).
void reduce_from_dense(Reduction reduction, const View& base, const std::byte* from, const View& to,
                       int64_t first, int64_t count);

}  // namespace plait
