#include "checkpoint/index.h"

#include "core/error.h"

namespace plait::checkpoint {
namespace {

bool overlap(const Piece& a, const Piece& b) {
  for (size_t axis = 0; axis < a.offset.size(); ++axis) {
    if (a.offset[axis] >= b.offset[axis] + b.shape[axis]) return false;
    if (b.offset[axis] >= a.offset[axis] + a.shape[axis]) return false;
  }
  return true;
}

/// Whatever the bytes, the reader refuses them or gives pieces that cover each tensor once.
void read_and_check(std::string_view file) {
  try {
    const Index index = read_index(file);
    for (const std::string& name : index.files) PLAIT_ASSERT(name.find('/') == name.npos);
    for (const auto& [name, type, pieces] : index.tensors) {
      uint64_t bits = 0;
      for (size_t i = 0; i < pieces.size(); ++i) {
        PLAIT_ASSERT(pieces[i].file < index.files.size());
        for (size_t j = 0; j < i; ++j) PLAIT_ASSERT(!overlap(pieces[i], pieces[j]));
        bits += type.bits_of(pieces[i].shape);
      }
      PLAIT_ASSERT(bits == type.bits_of(type.shape));
    }
  } catch (const ValueError&) {
  }
}

}  // namespace
}  // namespace plait::checkpoint

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace plait::checkpoint;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  read_and_check(input);
  // No mutation keeps a checksum right, so this is what reaches the parser.
  read_and_check(seal_index(input));
  return 0;
}
