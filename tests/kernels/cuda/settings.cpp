// The suites run on the plug-in that PLAIT_CUDA_PLUGIN names, or else on the real one. Arrays lie
// in pinned memory, which a GPU reaches at the same address.

#include "core/device.h"
#include "kernels/support.h"
#include "kernels/walk.h"

namespace plait::kernels {
namespace {

std::unique_ptr<Stream> on_gpu() { return std::make_unique<Stream>(open_cuda(0)); }

constexpr Setting kSettings[] = {{"CudaAligned", on_gpu, 80}, {"CudaUnaligned", on_gpu}};

}  // namespace

std::span<const Setting> settings() { return kSettings; }

/// Pinning is slow, so arrays are cut from a block, which goes when the last of them does.
std::shared_ptr<std::byte[]> shared_memory(int64_t size) {
  constexpr int64_t kBlockSize = 8 << 20, kAlignment = 256;
  static auto& block = *new std::shared_ptr<std::byte[]>;
  static int64_t used = 0;
  if (!block || used + size > kBlockSize) {
    std::byte* const data = open_cuda(0).allocate_pinned(std::max(size, kBlockSize));
    if (data == nullptr) throw std::bad_alloc();
    block.reset(data, [](std::byte* memory) { open_cuda(0).free_pinned(memory); });
    used = 0;
  }
  return {block,
          block.get() + std::exchange(used, used + divide_up(size, kAlignment) * kAlignment)};
}

}  // namespace plait::kernels
