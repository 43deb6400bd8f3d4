// Who gets in at a data port. Every socket here is one that the test itself listens on.

#include <gmock/gmock.h>

#include "support/job.h"
#include "transport/acceptor.h"
#include "transport/address.h"
#include "transport/sockets.h"
#include "transport/transport.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

void await_input(const Descriptor& socket) {
  pollfd watched{socket.get(), POLLIN, 0};
  ASSERT_EQ(poll(&watched, 1, 60'000), 1);
}

Outcome finish(Handshake handshake, const Descriptor& socket) {
  while (true) {
    const Outcome outcome = drive_handshake(handshake, socket.get());
    if (outcome != Outcome::kPending) return outcome;
    await_input(socket);
  }
}

/// All that arrives until the other end hangs up.
std::string drain(const Descriptor& socket) {
  std::string all;
  while (!testing::Test::HasFatalFailure()) {
    await_input(socket);
    std::array<char, 256> bytes{};
    const ssize_t size = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (size <= 0) break;
    all.append(bytes.data(), size);
  }
  return all;
}

void say(const Descriptor& socket, std::string_view bytes) {
  await_input(socket);
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

Descriptor call(const Address& address, bool is_local) {
  return is_local ? call_locally(address.name) : call_on_tcp(address.host, address.port);
}

constexpr size_t kChallengeBytes = kFramePrefixBytes + sizeof(Secret);

/// The parameter says whether the caller is on the same machine.
class Admission : public testing::TestWithParam<bool> {
 protected:
  void open(Clock::duration patience = 1h) {
    std::vector<Descriptor> listeners;
    listeners.push_back(listen_locally(address_.name));
    address_.port = port_of(listeners.emplace_back(listen_on_tcp(address_.host)));
    acceptor_.emplace(std::move(listeners), params_, 4, wakeup_fd_, patience);
  }
  Descriptor call() const { return plait::call(address_, GetParam()); }
  Outcome claim(const HandshakeParams& params, int rank) const {
    return finish(Handshake::as_caller(params, random_secret(), rank), call());
  }
  bool is_admitted(int rank) {
    for (int look = 0; look < 6000; ++look) {
      if (acceptor_->take(rank)) return true;
      std::this_thread::sleep_for(10ms);
    }
    return false;
  }

  Address address_{.name = text("plait-test-{:x}", digest_of(bytes_of(random_secret()))),
                   .host = "127.0.0.1"};
  const HandshakeParams params_{random_secret(), "the address"};
  WakeupFd wakeup_fd_;
  std::optional<Acceptor> acceptor_;
};

INSTANTIATE_TEST_SUITE_P(Ports, Admission, testing::Bool(),
                         [](const auto& info) { return info.param ? "Local" : "Tcp"; });

TEST_P(Admission, TakesTheRightKeyForTheRightAddressOnly) {
  open();
  EXPECT_EQ(claim({random_secret(), params_.address}, 1), Outcome::kRefused);
  EXPECT_EQ(claim({params_.key, "another rank's"}, 1), Outcome::kRefused);
  claim(params_, 4);
  claim(params_, -1);
  EXPECT_EQ(claim(params_, 2), Outcome::kDone);
  EXPECT_TRUE(is_admitted(2));
  EXPECT_FALSE(acceptor_->take(1));
}

TEST_P(Admission, AClaimHoldsNoKeyAndIsGoodOnce) {
  open();
  const Descriptor first = call();
  Handshake caller = Handshake::as_caller(params_, random_secret(), 1);
  await_input(first);
  caller.advance(recv(first.get(), caller.room().data(), caller.room().size(), 0));
  const std::string claim = caller.take_output();
  ASSERT_EQ(claim.size(), kMostFrameBytes);
  EXPECT_EQ(claim.find(bytes_of(params_.key)), std::string::npos);

  const Descriptor second = call();
  say(second, claim);
  EXPECT_EQ(drain(second).size(), kChallengeBytes);
  EXPECT_FALSE(acceptor_->take(1));
  send(first.get(), claim.data(), claim.size(), MSG_NOSIGNAL);
  EXPECT_TRUE(is_admitted(1));
}

TEST_P(Admission, HangsUpOnGarbageAndOnAFrameThatIsTooLarge) {
  open();
  const std::string too_large = std::string("pltd\1\2\xff\xff", 8) + std::string(65'535, 'x');
  for (const std::string& bytes : {std::string("G"), std::string(100'000, '\0'), too_large}) {
    const Descriptor stranger = call();
    say(stranger, bytes);
    EXPECT_LE(drain(stranger).size(), kChallengeBytes);
  }
  EXPECT_EQ(claim(params_, 3), Outcome::kDone);
}

TEST_P(Admission, HangsUpOnAnIdleCaller) {
  open(50ms);
  const Descriptor silent = call(), halting = call();
  say(halting, "plt");
  EXPECT_EQ(drain(silent).size(), kChallengeBytes);
  EXPECT_LE(drain(halting).size(), kChallengeBytes);
}

TEST_P(Admission, TheOldestIdleCallerMakesWay) {
  open();
  std::vector<Descriptor> idle(Acceptor::kMostCallers + 1);
  for (Descriptor& one : idle) await_input(one = call());
  EXPECT_EQ(claim(params_, 0), Outcome::kDone);
  EXPECT_EQ(drain(idle[0]).size(), kChallengeBytes);
}

TEST(Handshakes, ACallerRefusesAListenerWithoutTheKey) {
  const auto give = [](Handshake& to, const std::string& bytes) {
    to.advance(bytes.copy(to.room().data(), to.room().size()));
  };
  Handshake caller = Handshake::as_caller({random_secret(), "here"}, random_secret(), 1);
  give(caller, Handshake::as_listener({random_secret(), "here"}, random_secret()).take_output());
  // The best that it can do is to send the caller's own proof back.
  const std::string claim = caller.take_output();
  give(caller, std::string("pltd\1\3\x20\0", 8) + claim.substr(claim.size() - sizeof(Secret)));
  EXPECT_EQ(caller.outcome(), Outcome::kRefused);
}

TEST(Strangers, DoNotHarmAJob) {
  const JobConfig job{
      .world_size = 4, .node_count = 2, .timeout_seconds = 120, .node_sizes = {2, 2}};
  const auto job_result = run_job_clients(job, [](const JobConfig& config) {
    JobClient job_client(config);
    Transport transport(job_client);
    Stream stream;
    std::array<int32_t, 4> numbers{};
    numbers.at(config.rank) = 10 + config.rank;
    const auto swap_with = [&](int peer) {
      const auto of = [&](int rank) { return View::dense(&numbers.at(rank), DType::kInt32, {}); };
      transport.exchange(stream, {{{peer, {}, of(config.rank)}}, {{peer, {}, of(peer)}}});
    };
    swap_with(3 - config.rank);

    // Ranks 1 and 2 have yet to call rank 0, each at another port.
    std::vector<Descriptor> strangers;
    if (config.rank == 3) {
      const Address first = address_of(job_client, 0).value_or(Address{});
      for (size_t i = 0; i < Acceptor::kMostCallers + 20; ++i) {
        const Descriptor& stranger = strangers.emplace_back(call(first, i % 2 == 0));
        if (i < 10) say(stranger, std::string(i * 1000 + 1, 'p'));
      }
    }
    // Both hear from rank 3 first.
    const std::array<std::array<int, 2>, 4> partners{{{1, 2}, {3, 0}, {3, 0}, {1, 2}}};
    for (const int peer : partners.at(config.rank)) swap_with(peer);
    EXPECT_THAT(numbers, testing::ElementsAre(10, 11, 12, 13));
  });
  EXPECT_EQ(job_result.value_or(JobResult{}).report, "");
}

}  // namespace
}  // namespace plait
