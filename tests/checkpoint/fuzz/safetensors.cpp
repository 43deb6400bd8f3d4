#include "checkpoint/safetensors.h"

#include "core/error.h"

/// Whatever the bytes, the reader refuses them or gives tensors that lie inside the file.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace plait::checkpoint;
  try {
    const Header header = read_header({reinterpret_cast<const char*>(data), size});
    uint64_t covered = header.data_start;
    for (const Entry& entry : header.entries) {
      PLAIT_ASSERT(entry.begin <= entry.end && entry.end <= size - header.data_start);
      PLAIT_ASSERT(entry.type.bits_of(entry.type.shape) == 8 * (entry.end - entry.begin));
      covered += entry.end - entry.begin;
    }
    PLAIT_ASSERT(covered == size);
  } catch (const plait::ValueError&) {
  }
  return 0;
}
