// Prints how long ranks take to meet at a coordinator, and how that grows with their number. Each
// is a real client with a connection and a heartbeat of its own, but all are in this process.
// Usage: rendezvous [MOST_RANKS]

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <deque>
#include <thread>

#include "control/coordinator/coordinator.h"
#include "control/rank/job_client.h"
#include "control/system.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr int kRanksPerMachine = 8, kRepeats = 5;

struct Cost {
  double seconds = 0, processor_seconds = 0;
};

/// From the first call until every rank knows the machine of every other.
Cost cost_to_meet(int ranks) {
  JobConfig config{.world_size = ranks, .node_count = 0, .launched = true, .token = "benchmark"};
  Coordinator coordinator(config);
  config.master_port = coordinator.port();
  std::deque<JobClient> job_clients;
  for (config.rank = 0; config.rank < ranks; ++config.rank) {
    config.node_name = std::to_string(config.rank / kRanksPerMachine);
    job_clients.emplace_back(config);
  }
  const Clock::time_point start = Clock::now();
  const std::clock_t ticks = std::clock();
  for (JobClient& job_client : job_clients) job_client.join();
  for (JobClient& job_client : job_clients)
    PLAIT_ASSERT(job_client.machine_count() * kRanksPerMachine == ranks);
  const Cost cost{seconds_between(start, Clock::now()),
                  static_cast<double>(std::clock() - ticks) / CLOCKS_PER_SEC};

  std::deque<std::jthread> leaving;
  for (JobClient& job_client : job_clients)
    leaving.emplace_back([&job_client] { PLAIT_ASSERT(!job_client.leave()); });
  return cost;
}

Cost median_cost(int ranks) {
  std::array<Cost, kRepeats> costs;
  for (Cost& cost : costs) cost = cost_to_meet(ranks);
  std::ranges::sort(costs, {}, &Cost::seconds);
  return costs[kRepeats / 2];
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
  fmt::print("{:>6} {:>9} {:>12} {:>16} {:>6}\n", "ranks", "ms", "ms per rank", "CPU ms per rank",
             "ratio");
  double first = 0;
  for (int ranks = std::max(most / 8, kRanksPerMachine); ranks <= most; ranks *= 2) {
    const Cost cost = median_cost(ranks);
    const double each = 1000 * cost.seconds / ranks;
    if (first == 0) first = each;
    fmt::print("{:6} {:9.1f} {:12.3f} {:16.3f} {:6.2f}\n", ranks, each * ranks, each,
               1000 * cost.processor_seconds / ranks, each / first);
    std::fflush(stdout);
  }
}
