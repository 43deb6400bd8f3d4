#include "core/allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/device.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kLargestSmall = 32 << 10;
constexpr int64_t kCachedPerSmallClass = 8 << 20;
constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kSmallestSegment = 16 << 20;
constexpr int64_t kLargestBuffer = int64_t{1} << 48;
constexpr int64_t kDeviceAlignment = 512;
constexpr int64_t kLargestSmallOnDevice = 1 << 20;
constexpr int kLargePool = 0, kSmallPool = 1;

int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

int small_class(int64_t nbytes) { return std::bit_width<uint64_t>((nbytes - 1) / kAlignment); }

[[noreturn]] void refuse(int64_t nbytes, int64_t held) {
  fail(
      "out of memory: cannot allocate {} bytes ({:.1f} GiB) on a rank that holds {:.1f} GiB of "
      "tensors; use a smaller tensor, or split it over more ranks",
      nbytes, nbytes / 0x1p30, held / 0x1p30);
}

[[noreturn]] void refuse_on_device(const Device& device, int64_t nbytes, int64_t held,
                                   int64_t mapped) {
  const auto [free, total] = device.memory();
  fail(
      "out of memory: cannot allocate {} bytes ({:.2f} GiB) on cuda:{}, where {:.2f} of {:.2f} GiB "
      "are free; this rank holds {:.2f} GiB of tensors there, in {:.2f} GiB of segments. Use a "
      "smaller tensor, or split it over more ranks",
      nbytes, nbytes / 0x1p30, device.index(), free / 0x1p30, total / 0x1p30, held / 0x1p30,
      mapped / 0x1p30);
}

}  // namespace

Buffer::Buffer(Allocator& allocator, int64_t nbytes)
    : allocator_(allocator),
      data_(nbytes > 0 ? allocator.allocate(nbytes) : nullptr),
      nbytes_(nbytes),
      is_allocated_(true) {}

Buffer::Buffer(Allocator& allocator, std::span<std::byte> memory, std::shared_ptr<void> owner)
    : allocator_(allocator),
      data_(memory.data()),
      nbytes_(std::ssize(memory)),
      owner_(std::move(owner)) {}

Buffer::~Buffer() {
  if (!is_allocated_) data_ = nullptr;
  // On a GPU it is the stream that waits, so that the host may run ahead without taking more
  // memory.
  if (Stream& stream = allocator_.stream_; stream.device() != nullptr) {
    try {
      stream.wait(last_use_);
      // Another library may reuse its memory at once, on a stream of its own.
      last_use_ = owner_ ? stream.record() : Event();
    } catch (const Error&) {
      last_use_ = {};  // The GPU has failed, and runs nothing more.
    }
  }
  if (last_use_.reached()) {
    allocator_.release(data_, nbytes_, std::move(owner_));
  } else {
    allocator_.busy_.push_back({data_, nbytes_, std::move(owner_), std::move(last_use_)});
  }
}

Allocator::~Allocator() {
  for (Busy& busy : busy_) {
    while (!busy.until.wait_for(std::chrono::seconds(1))) continue;
    release(busy.data, busy.nbytes, std::move(busy.owner));
  }
  unmap_free_segments();
  if (stream_.device() != nullptr) return;
  stream_.run([lists = std::move(small_)] {
    for (const auto& list : lists) std::ranges::for_each(list, std::free);
  });
}

void Allocator::trim() {
  collect_busy();
  unmap_free_segments();
}

void Allocator::collect_busy() {
  // Dropping an owner may free more buffers, which must find the list in order.
  for (Busy& busy : std::exchange(busy_, {})) {
    if (busy.until.reached()) {
      release(busy.data, busy.nbytes, std::move(busy.owner));
    } else {
      busy_.push_back(std::move(busy));
    }
  }
}

std::byte* Allocator::allocate(int64_t nbytes) {
  // On a GPU the list is in the stream's order, and each question costs a call of the driver.
  if (!busy_.empty() && (stream_.device() == nullptr || busy_[0].until.reached())) collect_busy();
  std::byte* data = nullptr;
  if (nbytes > kLargestSmall || stream_.device() != nullptr) {
    data = allocate_large(nbytes);
  } else if (auto& cached = small_[small_class(nbytes)]; !cached.empty()) {
    data = cached.back();
    cached.pop_back();
  } else {
    data =
        static_cast<std::byte*>(std::aligned_alloc(kAlignment, kAlignment << small_class(nbytes)));
    if (data == nullptr) refuse(nbytes, held_);
  }
  held_ += nbytes;
  peak_ = std::max(peak_, held_);
  most_ever_held_ = std::max(most_ever_held_, held_);
  return data;
}

void Allocator::release(std::byte* data, int64_t nbytes, std::shared_ptr<void> owner) {
  const bool is_on_device = stream_.device() != nullptr;
  if (owner && !is_on_device) stream_.run([kept = std::move(owner)] {});
  if (data == nullptr) return;
  held_ -= nbytes;
  if (nbytes > kLargestSmall || is_on_device) return release_large(data);
  auto& cached = small_[small_class(nbytes)];
  if (std::ssize(cached) * nbytes < kCachedPerSmallClass) {
    cached.push_back(data);
  } else {
    stream_.run([data] { std::free(data); });
  }
}

std::byte* Allocator::allocate_large(int64_t nbytes) {
  if (nbytes > kLargestBuffer) refuse(nbytes, held_);
  const bool is_on_device = stream_.device() != nullptr;
  const int64_t size = round_up(nbytes, is_on_device ? kDeviceAlignment : kAlignment);
  const int pool = is_on_device && size <= kLargestSmallOnDevice ? kSmallPool : kLargePool;
  auto& free_by_size = free_by_size_[pool];
  auto fit = free_by_size.lower_bound({size, nullptr});
  if (fit == free_by_size.end()) {
    map_segment(size, pool);
    fit = free_by_size.lower_bound({size, nullptr});
  }
  std::byte* data = fit->second;
  free_by_size.erase(fit);
  Block& block = blocks_.at(data);
  if (const int64_t rest = block.size - size; rest > 0) {
    blocks_.emplace(data + size, Block{rest, block.segment, true, pool});
    free_by_size.emplace(rest, data + size);
  }
  block.size = size;
  block.is_free = false;
  return data;
}

void Allocator::release_large(std::byte* data) {
  auto block = blocks_.find(data);
  auto& free_by_size = free_by_size_[block->second.pool];
  const auto can_join = [&](auto other) {
    return other->second.is_free && other->second.segment == block->second.segment;
  };
  if (const auto next = std::next(block); next != blocks_.end() && can_join(next)) {
    free_by_size.erase({next->second.size, next->first});
    block->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && can_join(std::prev(block))) {
    const auto previous = std::prev(block);
    free_by_size.erase({previous->second.size, previous->first});
    previous->second.size += block->second.size;
    blocks_.erase(std::exchange(block, previous));
  }
  block->second.is_free = true;
  free_by_size.emplace(block->second.size, block->first);
}

void Allocator::map_segment(int64_t nbytes, int pool) {
  const int64_t size =
      pool == kSmallPool ? kHugePage : round_up(std::max(nbytes, kSmallestSegment), kHugePage);
  std::byte* segment =
      stream_.device() != nullptr ? map_on_device(nbytes, size) : map_on_host(nbytes, size);
  blocks_.emplace(segment, Block{size, segment, true, pool});
  free_by_size_[pool].emplace(size, segment);
  mapped_ += size;
}

/// Freeing waits for the whole GPU, so segments are given back only when there is no other room.
std::byte* Allocator::map_on_device(int64_t nbytes, int64_t size) {
  Device& device = *stream_.device();
  if (std::byte* segment = device.allocate(size)) return segment;
  for (const Busy& busy : busy_) {
    while (!busy.until.wait_for(std::chrono::seconds(1))) continue;
  }
  trim();
  if (&stream_.scratch() != this) stream_.scratch().trim();
  if (std::byte* segment = device.allocate(size)) return segment;
  refuse_on_device(device, nbytes, held_, mapped_);
}

std::byte* Allocator::map_on_host(int64_t nbytes, int64_t size) {
  // Some slack lets a repeated step settle on its segments; without a bound, sizes that keep
  // growing would leave all the smaller segments behind.
  const int64_t needed = std::max(most_ever_held_, held_ + nbytes);
  if (mapped_ + size > needed + needed / 8 + 2 * kSmallestSegment) unmap_free_segments();
  const auto map = [size] {
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  void* address = map();
  if (address == MAP_FAILED) {
    unmap_free_segments();
    stream_.synchronize();
    address = map();
  }
  if (address == MAP_FAILED) refuse(nbytes, held_);
  madvise(address, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(address);
}

void Allocator::unmap_free_segments() {
  for (auto block = blocks_.begin(); block != blocks_.end();) {
    const auto [size, segment, is_free, pool] = block->second;
    const auto next = std::next(block);
    const bool is_last = next == blocks_.end() || next->second.segment != segment;
    if (is_free && block->first == segment && is_last) {
      free_by_size_[pool].erase({size, segment});
      blocks_.erase(block);
      mapped_ -= size;
      ++epoch_;
      if (Device* device = stream_.device()) {
        stream_.native();  // Freeing waits only for what has been launched, not for what is held.
        device->free(segment);
      } else {
        stream_.run([address = segment, length = size] { munmap(address, length); });
      }
    }
    block = next;
  }
}

}  // namespace plait
