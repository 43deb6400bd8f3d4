#include <gtest/gtest.h>

#include <cstring>
#include <future>
#include <list>
#include <random>

#include "core/allocator.h"
#include "core/error.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
constexpr int64_t kMiB = 1 << 20;

TEST(Stream, RunsInOrderAndReportsAnErrorAtTheEvent) {
  Stream stream(100us);
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) stream.run([&order, i] { order.push_back(i); });
  stream.run([] { fail<IndexError>("late"); });
  EXPECT_THROW(stream.synchronize(), IndexError);
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
  EXPECT_NO_THROW(stream.synchronize());
}

TEST(Stream, WaitsForAnEventOfAnother) {
  Stream slow(20ms), fast(0us);
  int value = 0, seen = 0;
  slow.run([&] { value = 7; });
  fast.wait(slow.record());
  fast.run([&] { seen = value; });
  fast.synchronize();
  EXPECT_EQ(seen, 7);
}

TEST(Allocator, LiveBuffersNeverShareMemory) {
  Stream stream;
  Allocator allocator(stream);
  std::mt19937 random(3);
  struct Marked {
    Marked(Allocator& allocator, int64_t size, uint8_t mark)
        : buffer(allocator, size), size(size), mark(std::byte{mark}) {
      std::memset(buffer.data(), mark, size);
    }
    Buffer buffer;
    int64_t size;
    std::byte mark;
  };
  std::list<Marked> live;
  int64_t held = 0;
  for (int step = 0; step < 1500; ++step) {
    const auto size = static_cast<int64_t>(1 + random() % (64 << (random() % 13)));
    held += live.emplace_back(allocator, size, random()).size;
    if (live.size() < 30) continue;
    const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
    const std::byte* data = victim->buffer.data();
    ASSERT_TRUE(data[0] == victim->mark && std::memcmp(data, data + 1, victim->size - 1) == 0);
    held -= victim->size;
    live.erase(victim);
    ASSERT_EQ(allocator.held(), held);
  }
}

TEST(Allocator, FreedNeighboursHoldALargerBuffer) {
  Stream stream;
  Allocator allocator(stream);
  { const Buffer a(allocator, 5 * kMiB), b(allocator, 5 * kMiB), c(allocator, 5 * kMiB); }
  const int64_t mapped = allocator.mapped();
  const Buffer whole(allocator, 15 * kMiB);
  EXPECT_EQ(allocator.mapped(), mapped);
  EXPECT_EQ(allocator.peak(), 15 * kMiB);
}

TEST(Allocator, GrowingSizesDoNotPileUp) {
  Stream stream;
  Allocator allocator(stream);
  for (int64_t size = 20; size <= 400; size += 10) const Buffer buffer(allocator, size * kMiB);
  EXPECT_LE(allocator.mapped(), 500 * kMiB);
}

TEST(Allocator, ABufferIsNotReusedBeforeItsEvent) {
  Stream stream, other(0us);
  Allocator allocator(stream);
  std::promise<void> finish;
  other.run([finished = finish.get_future().share()] { finished.wait(); });
  const std::byte* address = nullptr;
  {
    Buffer busy(allocator, 256);
    address = busy.data();
    busy.used_until(other.record());
  }
  const Buffer meanwhile(allocator, 256);
  EXPECT_NE(meanwhile.data(), address);
  finish.set_value();
  other.synchronize();
  EXPECT_EQ(Buffer(allocator, 256).data(), address);
}

TEST(Allocator, RefusesWhatCannotBeHad) {
  Stream stream;
  Allocator allocator(stream);
  EXPECT_THROW(Buffer(allocator, int64_t{1} << 60), Error);
  EXPECT_EQ(allocator.held(), 0);
}

}  // namespace
}  // namespace plait
