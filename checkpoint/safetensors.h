#pragma once

// The header of a safetensors file: a little-endian length, then JSON that locates each tensor.

#include <utility>

#include "checkpoint/json.h"

namespace plait::checkpoint {

inline constexpr uint64_t kLongestHeader = 100'000'000;
inline constexpr size_t kMostAxes = 32;

using Counts = std::vector<uint64_t>;

/// A tensor's dtype and shape. A file may hold dtypes that plait lacks.
struct TensorType {
  std::string code;  ///< Such as "F32".
  Counts shape;
  uint64_t element_bits;

  /// It cannot overflow, for this shape or for a part of it.
  uint64_t bits_of(const Counts& sizes) const;
};

/// Reads the members "dtype" and "shape" of the tensor `name`.
TensorType read_type(std::string_view name, const Json& fields);

struct Entry {
  std::string name;
  TensorType type;
  uint64_t begin, end;  ///< From `data_start`.
};

struct Header {
  std::vector<Entry> entries;
  std::vector<std::pair<std::string, std::string>> metadata;
  uint64_t data_start;
};

/// A ValueError, with the cause, unless the header describes exactly this file. It reads no data.
Header read_header(std::string_view file);

}  // namespace plait::checkpoint
