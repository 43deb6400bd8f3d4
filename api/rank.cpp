#include "api/rank.h"

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "control/log.h"
#include "control/starters.h"
#include "control/variables.h"
#include "core/error.h"
#include "kernels/threads.h"
#include "ops/registry.h"

namespace plait {
namespace {

/// `plait launch` does this for its own ranks, but mpirun and srun do not.
void keep_to_share_of_cores() {
  if (!variable("OMP_NUM_THREADS")) kernels::set_thread_count(share_of_cores());
}

void join(Member& member) {
  if (member.is_bystander()) return;
  member.embed({.print = print_line});
  // Programs that this rank starts inherit its RANK. This tells them that the place is taken.
  if (member.config().world_size > 1) {
    setenv(kOwnerVariable, member.config().ownership().c_str(), 1);
  }
  member.join();
}

Parting work(Worker& worker, const std::function<void(Worker&)>& body) {
  try {
    join(worker.member());
    body(worker);
    worker.finish();
    return {};
  } catch (const std::exception& error) {
    worker.abandon();
    return {.kind = Parting::Kind::kRaised, .message = error.what(), .status = EXIT_FAILURE};
  }
}

}  // namespace

int run_rank(const std::function<void(Worker&)>& body) {
  // The launcher's pipe would otherwise hold lines back, and lose them if the rank is killed.
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    keep_to_share_of_cores();
    Worker worker(JobConfig::from_environment(), ops::basics());
    const Parting parting = work(worker, body);
    std::cout.flush();
    if (const auto verdict = worker.member().leave(parting)) return verdict->status;
    print_line(parting.message, true);
    return parting.status;
  } catch (const std::exception& error) {
    print_line(text("plait: {}", error.what()), true);
    return EXIT_FAILURE;
  }
}

}  // namespace plait
