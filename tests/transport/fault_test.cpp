#include <gmock/gmock.h>

#include "support/streams.h"
#include "transport/ranks.h"
#include "transport/transport.h"

namespace plait {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

const Site kLine{"train.py", 41};

/// A rank, with a buffer that is too large to be staged.
struct Rank {
  explicit Rank(const JobConfig& config, BlockingHook blocked = {})
      : number(config.rank), job_client(config, std::move(blocked)) {}

  View first(int64_t count) { return View::dense(values.data(), DType::kInt32, {count}); }
  View all() { return first(std::ssize(values)); }
  void exchange(const Exchange& exchange) { transport.exchange(*stream, exchange).wait(); }

  int number;
  JobClient job_client;
  Transport transport{job_client};
  std::unique_ptr<Stream> stream = stream_for(number);
  std::vector<int32_t> values = std::vector<int32_t>(suites_use_gpus ? 100'000 : 4'000'000, number);
};

class Failing : public testing::TestWithParam<TransportKind> {
 protected:
  std::string report_of(int world_size, const std::function<void(Rank&)>& body) {
    const auto job_result = run_ranks(world_size, GetParam(), [&](const JobConfig& config) {
      Rank rank(config);
      body(rank);
    });
    return job_result ? job_result->report : "the job did not fail";
  }
};

INSTANTIATE_TEST_SUITE_P(Transports, Failing, testing::ValuesIn(transports_to_test()),
                         name_transport);

TEST_P(Failing, BothRanksRaiseOnDifferentShapesAndNoByteIsUsed) {
  const std::string report = report_of(2, [](Rank& rank) {
    const Placement both = Placement::first_ranks(2);
    const Meta meta(rank.number == 0 ? Dims{4, 6} : Dims{6, 4}, DType::kFloat32,
                    Layout(both, {Sbp::split(0)}));
    const MessageTag tag{meta.digest(), 0};
    EXPECT_THROW(rank.exchange({{{1 - rank.number, tag, rank.first(12)}},
                                {{1 - rank.number, tag, rank.first(12)}},
                                {{"all_gather", "to_global", &kLine, both, meta}}}),
                 ConsistencyError);
    EXPECT_THAT(std::span(rank.values).first(12), Each(rank.number));
  });
  EXPECT_EQ(report,
            "plait: ranks disagree at an all_gather on ranks [0, 1]\n"
            "  rank 0     train.py:41  to_global  float32 (4, 6) split(0)\n"
            "  rank 1     train.py:41  to_global  float32 (6, 4) split(0)");
}

TEST_P(Failing, EmptyMessagesAreComparedToo) {
  const std::string report = report_of(2, [](Rank& rank) {
    const auto send = [&] { rank.exchange({.sends = {{1, {1, 3}, rank.first(0)}}}); };
    const auto receive = [&] {
      rank.exchange({.receives = {{1 - rank.number, kTag, rank.first(0)}}});
    };
    if (rank.number == 1) {
      EXPECT_THROW(receive(), ConsistencyError);
    } else if (suites_use_gpus) {
      // There a sender waits for its receiver, so the report may reach it here or later.
      EXPECT_THROW((send(), receive()), ConsistencyError);
    } else {
      send();
    }
  });
  EXPECT_THAT(report, StartsWith("plait: ranks disagree"));
}

TEST_P(Failing, ASizeThatDiffersIsShownAndAPureSenderRaisesAtItsNextWait) {
  const std::string report = report_of(2, [](Rank& rank) {
    if (rank.number == 0) rank.exchange({.sends = {{1, kTag, rank.first(3)}}});
    EXPECT_THROW(rank.exchange({.receives = {{1 - rank.number, kTag, rank.first(5)}}}),
                 ConsistencyError);
  });
  EXPECT_THAT(report, AllOf(HasSubstr("12 bytes"), HasSubstr("20 bytes")));
}

TEST_P(Failing, SendersMustAgreeOnAnAdoptedValue) {
  const std::string report = report_of(3, [](Rank& rank) {
    const TransferLabel label{"send", "to_global", &kLine};
    const MessageTag tag{1, static_cast<Digest>(rank.number)};
    const auto send = [&] { rank.exchange({{{2, tag, rank.first(0)}}, {}, {label}}); };
    if (rank.number < 2 && !suites_use_gpus) return send();
    if (rank.number < 2) {
      // On a GPU a sender waits for its receiver, so the report may reach it here or later.
      EXPECT_THROW((send(), rank.exchange({.receives = {{2, tag, rank.first(0)}}})),
                   ConsistencyError);
      return;
    }
    std::optional<Digest> adopted;
    EXPECT_THROW(
        rank.exchange({{},
                       {{.peer = 0, .tag = tag, .data = rank.first(0), .adopted_value = &adopted},
                        {.peer = 1, .tag = tag, .data = rank.first(0), .adopted_value = &adopted}},
                       {label}}),
        ConsistencyError);
  });
  EXPECT_THAT(report, testing::ContainsRegex("disagree at a send\n  rank 0 .*\n  rank 1 "));
}

TEST_P(Failing, TwoLargeSendsThatNobodyReadsAreADeadlock) {
  const std::string report = report_of(2, [](Rank& rank) {
    EXPECT_THROW(rank.exchange({.sends = {{1 - rank.number, kTag, rank.all()}}}), ConsistencyError);
  });
  EXPECT_THAT(report,
              StartsWith(suites_use_gpus ? "plait: ranks disagree at a transfer"
                                         : "plait: deadlock: ranks 0, 1 wait for each other"));
}

TEST_P(Failing, ALargeSendToARankThatHasFinishedRaises) {
  const std::string report = report_of(2, [](Rank& rank) {
    if (rank.number == 1) return rank.job_client.join();
    EXPECT_THROW(rank.exchange({.sends = {{1, kTag, rank.all()}}}), PeerError);
  });
  EXPECT_THAT(report, StartsWith("plait: rank 1 has finished"));
}

TEST_P(Failing, FullLinksBehindASlowRankAreNoDeadlock) {
  // Ranks 0 and 1 cannot take each other's addend until they have that of rank 2, which is late.
  const std::string report = report_of(3, [](Rank& rank) {
    if (rank.number == 2) {
      rank.job_client.join();
      std::this_thread::sleep_for(2s);
      return rank.exchange({.sends = {{0, kTag, rank.all()}, {1, kTag, rank.all()}}});
    }
    const int peer = 1 - rank.number;
    std::vector<int32_t> sums(rank.values.size());
    const View sum = View::dense(sums.data(), DType::kInt32, {std::ssize(sums)});
    rank.exchange({{{peer, kTag, rank.all()}},
                   {{.peer = 2, .tag = kTag, .data = sum, .base = rank.all()},
                    {.peer = peer, .tag = kTag, .data = sum, .base = sum, .after_receive = 0}}});
    EXPECT_EQ(std::ranges::count(sums, 3), sums.size());
  });
  EXPECT_EQ(report, "the job did not fail");
}

TEST_P(Failing, AnInterruptedTransferLeavesTheTransportUnusable) {
  run_ranks(2, GetParam(), [&](const JobConfig& config) {
    bool pressed = config.rank == 0;
    Rank rank(config, [&](const std::function<void()>& wait) {
      wait();
      if (std::exchange(pressed, false)) throw std::runtime_error("Ctrl-C");
    });
    if (rank.number == 1) {
      EXPECT_THROW(rank.exchange({.receives = {{0, kTag, rank.first(1)}}}), PeerError);
      return;
    }
    const auto receive = [&] { rank.exchange({.receives = {{1, kTag, rank.first(1)}}}); };
    EXPECT_THAT(receive, ThrowsMessage<std::runtime_error>(HasSubstr("Ctrl-C")));
    EXPECT_THAT(receive, ThrowsMessage<Error>(HasSubstr("was interrupted half-way")));
  });
}

TEST(Transports, CannotShareMemoryBetweenMachines) {
  const JobConfig job{.world_size = 2,
                      .node_count = 2,
                      .transport = TransportKind::kSharedMemory,
                      .node_sizes = {1, 1}};
  const auto body = [](const JobConfig& config) {
    Rank rank(config);
    rank.exchange(
        {{{1 - rank.number, kTag, rank.first(0)}}, {{1 - rank.number, kTag, rank.first(0)}}});
  };
  EXPECT_THAT([&] { run_job_clients(job, body); },
              ThrowsMessage<Error>(HasSubstr("are on different machines")));
}

TEST(Transports, MustBeOfOneKind) {
  const auto body = [](JobConfig config) {
    config.transport = config.rank == 0 ? TransportKind::kSharedMemory : TransportKind::kTcp;
    Rank rank(config);
    rank.exchange(
        {{{1 - rank.number, kTag, rank.first(0)}}, {{1 - rank.number, kTag, rank.first(0)}}});
  };
  EXPECT_THAT([&] { run_job_clients(2, TransportKind::kAuto, body); },
              ThrowsMessage<Error>(HasSubstr("give every rank the same PLAIT_TRANSPORT")));
}

}  // namespace
}  // namespace plait
