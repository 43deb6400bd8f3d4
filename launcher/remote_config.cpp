#include "launcher/remote_config.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "control/env/variables.h"
#include "control/net/rpc.h"

namespace plait::launcher {
namespace {

constexpr int kMostFields = 1 << 20;

/// Fields end with a zero byte, which no argument or variable can hold. It reads no further.
std::string read_field(int descriptor) {
  std::string field;
  for (char letter = 0; TEMP_FAILURE_RETRY(read(descriptor, &letter, 1)) == 1; field += letter) {
    if (letter == '\0') return field;
  }
  fail("`plait {}` is for `plait launch --hosts` to run, and needs ssh to pass stdin on",
       kRemoteCommand);
}

}  // namespace

std::string RemoteConfig::encoded() const {
  std::string bytes;
  const auto add = [&](const auto& field) { bytes += text("{}", field) + '\0'; };
  const auto add_all = [&](const auto& fields) {
    add(fields.size());
    for (const auto& field : fields) add(field);
  };
  add(version());
  add(node_rank);
  add_all(node_sizes);
  add(master_address);
  add(master_port);
  add(folder);
  add_all(variables);
  add_all(arguments);
  return bytes;
}

RemoteConfig RemoteConfig::read_from(int descriptor) {
  const auto field = [&] { return read_field(descriptor); };
  const auto number = [&] {
    return parse_number("a remote config's number", field(), 0, kMostFields);
  };
  if (const std::string other = field(); other != version()) {
    fail("it has plait {}, but `plait launch` has {}", version(), other);
  }
  RemoteConfig remote;
  remote.node_rank = number();
  std::generate_n(std::back_inserter(remote.node_sizes), number(), number);
  remote.master_address = field();
  remote.master_port = number();
  remote.folder = field();
  std::generate_n(std::back_inserter(remote.variables), number(), field);
  std::generate_n(std::back_inserter(remote.arguments), number(), field);
  return remote;
}

Descriptor apply_environment(const RemoteConfig& remote) {
  checked(chdir(remote.folder.c_str()), "enter " + remote.folder);
  setenv("PWD", remote.folder.c_str(), 1);
  for (const std::string& entry : remote.variables) {
    const size_t equals = entry.find('=');
    setenv(entry.substr(0, equals).c_str(), entry.substr(equals + 1).c_str(), 1);
  }
  Descriptor line(checked(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "keep stdin"));
  const Descriptor nothing(checked(open("/dev/null", O_RDONLY), "open /dev/null"));
  dup2(nothing.get(), STDIN_FILENO);
  return line;
}

void follow_signals(Descriptor line, double heartbeat_seconds) {
  // Longer than the job's own limit, so that the job's report comes first.
  const int limit_ms = static_cast<int>(std::min(heartbeat_seconds + 5, 1e6) * 1000);
  std::thread([line = std::move(line), limit_ms] {
    pollfd watched{line.get(), POLLIN, 0};
    for (char order = 0; TEMP_FAILURE_RETRY(poll(&watched, 1, limit_ms)) > 0 &&
                         TEMP_FAILURE_RETRY(read(line.get(), &order, 1)) == 1;) {
      if (order != 0) kill(getpid(), order);
    }
    kill(getpid(), SIGTERM);
  }).detach();
}

}  // namespace plait::launcher
