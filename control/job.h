#pragma once

#include <functional>
#include <string>

namespace plait {

enum class TransportKind { kAuto, kSharedMemory, kTcp };

/// A rank's place in its job, and the job's settings.
struct JobConfig {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int node_count = 1;
  std::string master_address = "127.0.0.1";
  int master_port = 0;
  TransportKind transport = TransportKind::kAuto;
  double timeout_seconds = 7200;
  double heartbeat_seconds = 20;
  bool debug = false;

  /// What the launcher and the PLAIT_* variables say. With none set, a job of one rank.
  static JobConfig from_environment();
};

/// How a rank blocks without holding up the program that embeds it. `blocked(wait)` calls `wait`,
/// which returns within a fraction of a second. Python releases the GIL around it, and afterwards
/// throws if Ctrl-C was pressed. It may be called on any thread.
using BlockingHook = std::function<void(const std::function<void()>& wait)>;

}  // namespace plait
