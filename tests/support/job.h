#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "control/coordinator/coordinator.h"
#include "core/error.h"

namespace plait {

/// Runs `body` once for each rank, on threads, and plays the launcher to them. Each body makes its
/// own JobClient from the config that it is given, which is `job` with the rank filled in.
///
/// It rethrows the first exception, passing over a PeerError if another explains it. If none
/// escapes, the result is why the job failed, if it did.
inline std::optional<JobResult> run_job_clients(JobConfig job,
                                                const std::function<void(const JobConfig&)>& body,
                                                Coordinator::Callbacks callbacks = {}) {
  job.launched = true;
  job.token = "the token of a test";
  Coordinator coordinator(job, std::move(callbacks));
  job.master_port = coordinator.port();

  std::mutex mutex;
  std::exception_ptr cause, consequence;
  const auto run = [&](const JobConfig& config) {
    const auto keep = [&](std::exception_ptr& first) {
      const std::lock_guard lock(mutex);
      if (!first) first = std::current_exception();
      return ProcessEnd{.status = 1};
    };
    ProcessEnd end;
    try {
      body(config);
    } catch (const PeerError&) {
      end = keep(consequence);
    } catch (...) {
      end = keep(cause);
    }
    coordinator.process_ended(config.rank, end);
  };
  std::vector<std::thread> threads;
  for (job.rank = 0; job.rank < job.world_size; ++job.rank) {
    job.local_rank = job.rank;
    threads.emplace_back(run, job);
  }
  for (std::thread& thread : threads) thread.join();
  if (cause || consequence) std::rethrow_exception(cause ? cause : consequence);
  while (!coordinator.await_end()) {
  }
  return coordinator.job_result();
}

inline std::optional<JobResult> run_job_clients(int world_size, TransportKind transport,
                                                const std::function<void(const JobConfig&)>& body) {
  // The timeout only guards against a hang.
  return run_job_clients({.world_size = world_size, .transport = transport, .timeout_seconds = 120},
                         body);
}

}  // namespace plait
