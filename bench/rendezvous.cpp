// Prints how long ranks take to meet at a coordinator, and how that grows with their number. Each
// is a real member with a connection and a heartbeat of its own, but all are in this process.
// Usage: rendezvous [MOST_RANKS]

#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "control/coordinator.h"
#include "control/member.h"
#include "control/system.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr int kRanksPerMachine = 8, kRepeats = 5;

/// From the first call until every rank knows the machine of every other.
double seconds_to_meet(int ranks) {
  JobConfig config{.world_size = ranks, .node_count = 0, .launched = true, .token = "benchmark"};
  Coordinator coordinator(config);
  config.master_port = coordinator.port();
  std::deque<Member> members;
  for (config.rank = 0; config.rank < ranks; ++config.rank) {
    config.node_name = std::to_string(config.rank / kRanksPerMachine);
    members.emplace_back(config);
  }
  const Clock::time_point start = Clock::now();
  for (Member& member : members) member.join();
  for (Member& member : members) PLAIT_ASSERT(member.machine_count() * kRanksPerMachine == ranks);
  const double seconds = seconds_between(start, Clock::now());

  std::deque<std::jthread> leaving;
  for (Member& member : members) leaving.emplace_back([&member] { PLAIT_ASSERT(!member.leave()); });
  return seconds;
}

double median_seconds(int ranks) {
  std::array<double, kRepeats> times;
  for (double& time : times) time = seconds_to_meet(ranks);
  std::ranges::sort(times);
  return times[kRepeats / 2];
}

}  // namespace
}  // namespace plait

int main(int count, char** words) {
  using namespace plait;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  const int most = count > 1 ? std::stoi(words[1]) : 1024;
  fmt::print("Meeting at the coordinator, median of {}. A ratio of 1 is linear growth.\n",
             kRepeats);
  fmt::print("{:>6} {:>9} {:>12} {:>6}\n", "ranks", "ms", "ms per rank", "ratio");
  double first = 0;
  for (int ranks = std::max(most / 8, kRanksPerMachine); ranks <= most; ranks *= 2) {
    const double each = 1000 * median_seconds(ranks) / ranks;
    if (first == 0) first = each;
    fmt::print("{:6} {:9.1f} {:12.3f} {:6.2f}\n", ranks, each * ranks, each, each / first);
  }
}
