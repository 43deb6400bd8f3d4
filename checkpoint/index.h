#pragma once

// The index of a checkpoint, which says where each piece of each tensor lies.
// docs/formats.md describes the format.

#include "checkpoint/safetensors.h"

namespace plait::checkpoint {

inline constexpr uint64_t kIndexVersion = 1;
inline constexpr uint64_t kLongestIndex = 1'000'000'000;

struct Piece {
  uint64_t file;  ///< A position in `Index::files`.
  Counts offset, shape;
  std::string checksums;  ///< One for each `Index::chunk_bytes` of the piece, joined.
};

/// Its pieces cover it exactly once.
struct IndexedTensor {
  std::string name;
  TensorType type;
  std::vector<Piece> pieces;
};

struct Index {
  uint64_t chunk_bytes;
  std::vector<std::string> files;  ///< Plain names, which cannot lead out of the folder.
  std::vector<IndexedTensor> tensors;
  std::string state, random;  ///< What holds the tensors, and the plain values; opaque here.
};

/// The text of an index file: `contents`, a JSON object, with its version and its checksum.
std::string seal_index(std::string_view contents);

/// A ValueError, with the cause, unless the file is undamaged, of this version, and consistent.
Index read_index(std::string_view file);

}  // namespace plait::checkpoint
