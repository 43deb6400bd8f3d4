#include "control/job.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "core/error.h"

namespace plait {
namespace {

constexpr int kMaxWorldSize = 1 << 20;

/// An empty variable counts as unset.
std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

template <class Number>
Number number(const char* name, Number fallback, Number lowest, Number highest) {
  const std::optional<std::string> value = variable(name);
  if (!value) return fallback;
  Number parsed{};
  const char* last = value->data() + value->size();
  const auto [end, error] = std::from_chars(value->data(), last, parsed);
  if (error != std::errc() || end != last || !(parsed >= lowest && parsed <= highest)) {
    fail<ValueError>("{} is \"{}\", but must be {} from {} to {}", name, *value,
                     std::is_integral_v<Number> ? "an integer" : "a number", lowest, highest);
  }
  return parsed;
}

double seconds(const char* name, double fallback) { return number(name, fallback, 0.1, 1e9); }

bool is_on(const char* name) {
  std::string value = variable(name).value_or("0");
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  if (value == "1" || value == "true" || value == "on" || value == "yes") return true;
  if (value == "0" || value == "false" || value == "off" || value == "no") return false;
  fail<ValueError>("{} is \"{}\", but must be 1 or 0", name, value);
}

TransportKind transport_kind() {
  const std::string name = variable("PLAIT_TRANSPORT").value_or("auto");
  if (name == "auto") return TransportKind::kAuto;
  if (name == "shm") return TransportKind::kSharedMemory;
  if (name == "tcp") return TransportKind::kTcp;
  if (name == "mpi") return TransportKind::kMpi;
  fail<ValueError>("PLAIT_TRANSPORT is \"{}\", but must be auto, shm, tcp or mpi", name);
}

std::string seat_of(const JobConfig& config) {
  return text("rank {} at port {} is process ", config.rank, config.master_port);
}

}  // namespace

JobConfig JobConfig::from_environment() {
  JobConfig config;
  config.world_size = number("WORLD_SIZE", 1, 1, kMaxWorldSize);
  if (config.world_size > 1) {
    if (!variable("RANK")) {
      fail<ValueError>("WORLD_SIZE is {} but RANK is not set; start the job with `plait launch`",
                       config.world_size);
    }
    config.rank = number("RANK", 0, 0, config.world_size - 1);
    config.local_rank = number("LOCAL_RANK", config.rank, 0, config.world_size - 1);
  }
  config.launched = variable(kLauncherVariable) && variable("WORLD_SIZE");
  if (config.world_size > 1 || config.launched) {
    config.master_address = variable("MASTER_ADDR").value_or(config.master_address);
    config.master_port = number("MASTER_PORT", 0, 1, 65535);
  }
  config.transport = transport_kind();
  config.timeout_seconds = seconds("PLAIT_TIMEOUT_SECONDS", config.timeout_seconds);
  config.heartbeat_seconds = seconds("PLAIT_HEARTBEAT_SECONDS", config.heartbeat_seconds);
  config.warning_seconds = seconds("PLAIT_WARNING_SECONDS", config.warning_seconds);
  config.debug = is_on("PLAIT_DEBUG");

  const std::string owner = variable(kOwnerVariable).value_or("");
  if (owner.starts_with(seat_of(config)) && owner != config.ownership()) {
    // The child of a lone rank needs nobody, so it can be a job of its own.
    config.is_child = config.world_size > 1;
    config.launched = false;
  }
  return config;
}

std::string JobConfig::ownership() const { return seat_of(*this) + std::to_string(getpid()); }

void Verdict::raise() const {
  if (kind == Kind::kAbort) throw JobAborted(report, status);
  if (kind == Kind::kDisagreement) throw ConsistencyError(report);
  throw PeerError(report);
}

}  // namespace plait
