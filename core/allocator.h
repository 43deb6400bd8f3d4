#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "core/stream.h"

namespace plait {

class Allocator;

/// Memory for a tensor: an allocator's, or memory that `owner`, if any, keeps alive.
class Buffer {
 public:
  /// Touches no page. Throws an Error if the memory cannot be had.
  Buffer(Allocator& allocator, int64_t nbytes);
  Buffer(Allocator& allocator, std::span<std::byte> memory, std::shared_ptr<void> owner);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  std::byte* data() const { return data_; }
  int64_t nbytes() const { return nbytes_; }
  bool is_foreign() const { return owner_ != nullptr; }
  /// Notes a use on a stream other than the allocator's. The memory is not reused before it ends.
  void used_until(Event event) { last_use_ = std::move(event); }

 private:
  Allocator& allocator_;
  std::byte* data_ = nullptr;
  int64_t nbytes_ = 0;
  bool is_allocated_ = false;
  std::shared_ptr<void> owner_;
  Event last_use_;
};

/// Caches memory, so that a steady step makes no system call and takes no page fault. A freed block
/// is given out again at once: its next user is later on the same stream. It holds the memory
/// of its stream's device. One thread at a time.
class Allocator {
 public:
  explicit Allocator(Stream& stream) : stream_(stream) {}
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  /// Bytes in live buffers.
  int64_t held() const { return held_; }
  int64_t peak() const { return peak_; }
  void reset_peak() { peak_ = held_; }
  /// Bytes mapped for large buffers, live or cached.
  int64_t mapped() const { return mapped_; }
  /// Gives cached segments back to the system.
  void trim();
  /// Grows whenever a segment is given back, which leaves addresses that were kept invalid.
  uint64_t epoch() const { return epoch_; }

 private:
  friend class Buffer;
  struct Block {
    int64_t size;
    std::byte* segment;
    bool is_free;
    int pool;
  };
  struct Busy {
    std::byte* data;
    int64_t nbytes;
    std::shared_ptr<void> owner;
    Event until;
  };
  static constexpr int kSmallClasses = 10;  // 64 bytes to 32 KiB, by powers of two

  std::byte* allocate(int64_t nbytes);
  void release(std::byte* data, int64_t nbytes, std::shared_ptr<void> owner);
  void collect_busy();
  std::byte* allocate_large(int64_t nbytes);
  void release_large(std::byte* data);
  void map_segment(int64_t nbytes, int pool);
  std::byte* map_on_host(int64_t nbytes, int64_t size);
  std::byte* map_on_device(int64_t nbytes, int64_t size);
  void unmap_free_segments();

  Stream& stream_;
  std::array<std::vector<std::byte*>, kSmallClasses> small_;
  // Large buffers are cut from segments by best fit and merged when freed, so that the memory of
  // activations can hold gradients of other sizes.
  std::map<std::byte*, Block> blocks_;
  // On a GPU small buffers are too, from segments of their own, so that none pins a large segment.
  std::array<std::set<std::pair<int64_t, std::byte*>>, 2> free_by_size_;
  uint64_t epoch_ = 0;
  std::vector<Busy> busy_;
  int64_t held_ = 0, peak_ = 0, mapped_ = 0, most_ever_held_ = 0;
};

}  // namespace plait
