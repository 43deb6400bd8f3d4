#include <gmock/gmock.h>
#include <sys/mman.h>

#include <numeric>

#include "support/streams.h"
#include "transport/ranks.h"
#include "transport/transport.h"

namespace plait {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

/// More than any link can stage, even with the kernel's TCP buffers.
constexpr int64_t kHuge = 3'000'001;

View view_of(std::vector<int32_t>& values) {
  return View::dense(values.data(), DType::kInt32, {std::ssize(values)});
}

std::vector<int32_t> counting(int64_t count, int32_t first, int32_t step = 1) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = std::exchange(first, first + step);
  return values;
}

class Exchanging : public testing::TestWithParam<TransportKind> {
 protected:
  using Body = std::function<void(int rank, const std::function<void(Exchange)>& exchange)>;

  void run(int world_size, const Body& body) {
    const auto job_result = run_ranks(world_size, GetParam(), [&](const JobConfig& config) {
      JobClient job_client(config);
      Transport transport(job_client);
      const auto stream = stream_for(config.rank);
      body(config.rank, [&](const Exchange& all) { transport.exchange(*stream, all).wait(); });
    });
    EXPECT_EQ(job_result ? job_result->report : "", "");
  }
};

INSTANTIATE_TEST_SUITE_P(Transports, Exchanging, testing::ValuesIn(transports_to_test()),
                         name_transport);

TEST_P(Exchanging, SwapsMessagesOfAwkwardSizes) {
  run(2, [](int rank, const auto& exchange) {
    for (int64_t count : {0L, 1L, 15L, 16L, 17L, 1024L, 4097L, 16384L, 262'145L, kHuge, 3L}) {
      std::vector<int32_t> mine = counting(count, rank * 7), theirs(count, -1);
      exchange({{{1 - rank, kTag, view_of(mine)}}, {{1 - rank, kTag, view_of(theirs)}}});
      EXPECT_TRUE(theirs == counting(count, (1 - rank) * 7)) << count;
    }
  });
}

TEST_P(Exchanging, KeepsTheOrderOfManyMessagesToOnePeer) {
  run(2, [](int rank, const auto& exchange) {
    std::vector<std::vector<int32_t>> messages(500);
    Exchange all;
    for (int i = 0; i < 500; ++i) {
      messages[i] = rank == 0 ? counting(i * 13, i) : std::vector<int32_t>(i * 13);
      const MessageTag tag{static_cast<Digest>(i), 0};
      if (rank == 0) all.sends.push_back({1, tag, view_of(messages[i])});
      if (rank == 1) all.receives.push_back({0, tag, view_of(messages[i])});
    }
    exchange(all);
    for (int i = 0; i < 500; ++i) EXPECT_TRUE(messages[i] == counting(i * 13, i)) << i;
  });
}

TEST_P(Exchanging, MovesStridedViewsInRowMajorOrder) {
  run(2, [](int rank, const auto& exchange) {
    constexpr int64_t kRows = 301, kColumns = 1003;
    if (rank == 0) {
      std::vector<int32_t> values = counting(kRows * kColumns, 0);
      const View matrix = View::dense(values.data(), DType::kInt32, {kRows, kColumns});
      exchange({.sends = {{1, kTag, matrix.permuted({1, 0})}}});
      return;
    }
    // Into a block of a wider matrix, whose rows are filled from the bottom up.
    std::vector<int32_t> wide(kColumns * (kRows + 2), -1);
    const View block = View::dense(wide.data(), DType::kInt32, {kColumns, kRows + 2})
                           .sliced(1, 1, kRows)
                           .sliced(0, kColumns - 1, kColumns, -1);
    exchange({.receives = {{0, kTag, block}}});
    int64_t wrong = 0;
    for (int64_t i = 0; i < kColumns; ++i) {
      for (int64_t j = 0; j < kRows + 2; ++j) {
        const bool is_margin = j == 0 || j == kRows + 1;
        wrong += wide[i * (kRows + 2) + j] != (is_margin ? -1 : j * kColumns - 1 - i);
      }
    }
    EXPECT_EQ(wrong, 0);
  });
}

TEST_P(Exchanging, SendsARepeatedElementAndOddBytes) {
  run(2, [](int rank, const auto& exchange) {
    uint8_t one = 9;
    std::vector<uint8_t> many(100'003);
    const View repeated = View::dense(&one, DType::kUInt8, {}).expanded({100'003});
    exchange({{{1 - rank, kTag, repeated}},
              {{1 - rank, kTag, View::dense(many.data(), DType::kUInt8, {100'003})}}});
    EXPECT_EQ(std::count(many.begin(), many.end(), 9), 100'003);
  });
}

TEST_P(Exchanging, ReducesInPlaceWithoutOvertakingItsSend) {
  run(2, [](int rank, const auto& exchange) {
    const int64_t count = suites_use_gpus ? 100'001 : kHuge;  // The doubles add slowly.
    std::vector<int32_t> values = counting(count, rank, 1 + rank);
    const View all = view_of(values);
    exchange({{{1 - rank, kTag, all}},
              {{.peer = 1 - rank, .tag = kTag, .data = all, .base = all, .after_send = 0}}});
    EXPECT_TRUE(values == counting(count, 1, 3));
  });
}

TEST_P(Exchanging, SwapsLongMessagesIntoSumsAndStridedViews) {
  run(2, [](int rank, const auto& exchange) {
    constexpr int64_t kCount = 100'003;
    // Over shared memory, all but the first round are read from the sender's own memory.
    for (int32_t round = 0; round < 3; ++round) {
      std::vector<int32_t> mine = counting(kCount, rank + round), sums(kCount), spaced(2 * kCount);
      const Send send{1 - rank, kTag, view_of(mine)};
      exchange({{send, send},
                {{.peer = 1 - rank, .tag = kTag, .data = view_of(sums), .base = view_of(mine)},
                 {1 - rank, kTag, view_of(spaced).sliced(0, 1, kCount, 2)}}});
      mine.assign(kCount, -1);
      EXPECT_TRUE(sums == counting(kCount, 1 + 2 * round, 2));
      int64_t wrong = 0;
      for (int64_t i = 0; i < 2 * kCount; ++i) {
        wrong += spaced[i] != i % 2 * (i / 2 + 1 - rank + round);
      }
      EXPECT_EQ(wrong, 0);
    }
  });
}

TEST_P(Exchanging, SendsMemoryThatNoOtherProcessMayRead) {
  run(2, [](int rank, const auto& exchange) {
    constexpr int64_t kCount = 1 << 17, kBytes = kCount * sizeof(int32_t);
    auto* mine = static_cast<int32_t*>(
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::iota(mine, mine + kCount, rank);
    for (int round = 0; round < 4; ++round) {
      // The processor still lets us read these pages, but process_vm_readv refuses them.
      if (round == 2 && GetParam() == TransportKind::kSharedMemory) {
        EXPECT_EQ(mprotect(mine + kCount / 2, kBytes / 2, PROT_WRITE), 0);
      }
      std::vector<int32_t> theirs(kCount);
      Receive receive{1 - rank, kTag, view_of(theirs)};
      if (rank == 0) receive.base = receive.data;
      exchange({{{1 - rank, kTag, View::dense(mine, DType::kInt32, {kCount})}}, {receive}});
      EXPECT_TRUE(theirs == counting(kCount, 1 - rank));
    }
    munmap(mine, kBytes);
  });
}

TEST_P(Exchanging, ReducesBetweenStridedViews) {
  run(2, [](int rank, const auto& exchange) {
    // Rows that are long enough to be reduced where they lie, and rows that are not.
    for (int64_t width : {3, 100}) {
      std::vector<int32_t> part = counting(999 * width, 0, 5), base = counting(999 * 2 * width, 0);
      std::vector<int32_t> out(999 * width);
      const View left_half =
          View::dense(base.data(), DType::kInt32, {999, 2 * width}).sliced(1, 0, width);
      exchange({{{1 - rank, kTag, view_of(part)}},
                {{.peer = 1 - rank,
                  .tag = kTag,
                  .data = View::dense(out.data(), DType::kInt32, {999, width}),
                  .base = left_half}}});
      int64_t wrong = 0;
      for (int64_t i = 0; i < 999 * width; ++i) wrong += out[i] != 6 * i + i / width * width;
      EXPECT_EQ(wrong, 0) << width;
    }
  });
}

TEST_P(Exchanging, SumsInTheListedOrderWhicheverPeerIsFirst) {
  run(3, [&](int rank, const auto& exchange) {
    // (1e8 - 1e8) + 1 is 1, but (1e8 + 1) - 1e8 is 0 in float32.
    std::vector<float> values(1000, std::array{1e8F, -1e8F, 1.0F}[rank]);
    const View all = View::dense(values.data(), DType::kFloat32, {1000});
    if (rank == 0) {
      exchange(
          {.receives = {{.peer = 1, .tag = kTag, .data = all, .base = all},
                        {.peer = 2, .tag = kTag, .data = all, .base = all, .after_receive = 0}}});
      EXPECT_THAT(values, Each(1.0F));
      return;
    }
    const View nothing = all.sliced(0, 0, 0);
    // On GPUs a send waits for its receiver, and the sum is taken when all addends are there.
    if (rank == 1 && !suites_use_gpus) exchange({.receives = {{2, kTag, nothing}}});
    exchange({.sends = {{0, kTag, all}}});
    if (rank == 2 && !suites_use_gpus) exchange({.sends = {{1, kTag, nothing}}});
  });
}

TEST_P(Exchanging, RunsAnAllToAllOnMoreRanksThanCores) {
  constexpr int kRanks = 8;
  run(kRanks, [](int rank, const auto& exchange) {
    for (int round = 0; round < 50; ++round) {
      const int64_t count = round == 25 ? 300'000 : round;
      std::vector<std::vector<int32_t>> out(kRanks), in(kRanks, std::vector<int32_t>(count));
      Exchange all;
      for (int peer = 0; peer < kRanks; ++peer) {
        if (peer == rank) continue;
        out[peer].assign(count, round * 100 + rank * 10 + peer);
        all.sends.push_back({peer, kTag, view_of(out[peer])});
        all.receives.push_back({peer, kTag, view_of(in[peer])});
      }
      exchange(all);
      for (int peer = 0; peer < kRanks; ++peer) {
        if (peer == rank) continue;
        EXPECT_EQ(std::ranges::count(in[peer], round * 100 + peer * 10 + rank), count);
      }
    }
  });
}

TEST_P(Exchanging, AFirstSmallSendDoesNotWaitForItsReceiver) {
  run(3, [](int rank, const auto& exchange) {
    std::vector<int32_t> mine{rank}, theirs{-1};
    exchange({.sends = {{(rank + 1) % 3, kTag, view_of(mine)}}});
    exchange({.receives = {{(rank + 2) % 3, kTag, view_of(theirs)}}});
    EXPECT_THAT(theirs, ElementsAre((rank + 2) % 3));
  });
}

TEST_P(Exchanging, ASendThatFitsTheStagingMemoryDoesNotWaitForItsReceiver) {
  run(2, [](int rank, const auto& exchange) {
    std::vector<int32_t> mine = counting(10'000, rank), theirs(10'000);
    exchange({.sends = {{1 - rank, kTag, view_of(mine)}}});
    exchange({.receives = {{1 - rank, kTag, view_of(theirs)}}});
    EXPECT_TRUE(theirs == counting(10'000, 1 - rank));
  });
}

TEST_P(Exchanging, AReceiverAdoptsTheValueOfATag) {
  run(2, [](int rank, const auto& exchange) {
    std::vector<int32_t> values{5 - 5 * rank};
    if (rank == 0) return exchange({.sends = {{1, {1, 77}, view_of(values)}}});
    std::optional<Digest> adopted;
    exchange({.receives = {
                  {.peer = 0, .tag = {1, 0}, .data = view_of(values), .adopted_value = &adopted}}});
    EXPECT_EQ(adopted, 77);
    EXPECT_THAT(values, ElementsAre(5));
  });
}

TEST_P(Exchanging, TakesTurnsFromDifferentThreads) {
  run(2, [](int rank, const auto& exchange) {
    for (int32_t round = 0; round < 4; ++round) {
      std::vector<int32_t> mine{round + rank}, theirs{-1};
      std::thread([&] {
        exchange({{{1 - rank, kTag, view_of(mine)}}, {{1 - rank, kTag, view_of(theirs)}}});
      }).join();
      EXPECT_THAT(theirs, ElementsAre(round + 1 - rank));
    }
  });
}

TEST_P(Exchanging, FollowsTheOrderOfAStreamWithItsOwnThread) {
  run_ranks(2, GetParam(), [](const JobConfig& config) {
    JobClient job_client(config);
    Transport transport(job_client);
    const int peer = 1 - config.rank;
    std::vector<int32_t> mine(100), theirs(100);
    Stream stream(std::chrono::microseconds(2000));
    stream.run([&] { std::ranges::fill(mine, config.rank + 1); });
    const Event done = transport.exchange(
        stream, {{{peer, kTag, view_of(mine)}}, {{peer, kTag, view_of(theirs)}}});
    stream.run([&] { std::ranges::fill(mine, -1); });
    done.wait();
    EXPECT_THAT(theirs, Each(peer + 1));
  });
}

TEST_P(Exchanging, RefusesAPeerOutsideTheJob) {
  run(2, [](int, const auto& exchange) {
    EXPECT_THAT(
        [&] {
          exchange({.sends = {{2, kTag, {}}}});
        },
        testing::ThrowsMessage<Error>(HasSubstr("no rank 2 in a job of 2")));
  });
}

}  // namespace
}  // namespace plait
