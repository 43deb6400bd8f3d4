#include "control/coordinator/status.h"

#include <optional>

#include "control/net/rpc.h"
#include "control/timing.h"
#include "control/wire.pb.h"
#include "core/error.h"

namespace plait {

std::string job_status(const JobAddress& job) {
  std::optional<std::string> table;
  bool ended = false;
  const auto hear = [&](const wire::Notice* notice) {
    if (notice != nullptr && notice->has_status()) table = notice->status();
    ended = true;
  };
  RpcClient client({.host = job.host, .port = job.port, .is_observer = true}, hear,
                   [](const Connection&) {});
  wire::Request request;
  request.set_ask_status(true);
  client.send(request);
  const Clock::time_point deadline = Clock::now() + kLinger;
  while (!ended && Clock::now() < deadline) client.poll(kBlockingSlice);
  if (client.was_refused()) fail("{}", client.failure());
  if (!table) fail("no job answers at port {} on {}", job.port, job.host);
  return *table;
}

}  // namespace plait
