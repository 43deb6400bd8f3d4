#include "control/member.h"

#include <unistd.h>

#include <algorithm>

#include "control/coordinator.h"
#include "control/envoy.h"
#include "control/log.h"
#include "control/network.h"
#include "control/rpc.h"
#include "control/timeline.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {
namespace {

/// Waits until `ask` gives what the coordinator has to tell.
template <class News>
News await_news(Member& member, const std::function<std::optional<News>()>& ask) {
  static const TransferLabel kMeeting{kRendezvous, "join"};
  const Awaited coordinator{.peer = 0};
  std::optional<News> news;
  while (!news) member.wait(kMeeting, {&coordinator, 1}, [&] { news = ask(); });
  member.record_progress();
  return std::move(*news);
}

}  // namespace

struct Member::State {
  State(JobConfig config, BlockingHook blocked)
      : config(std::move(config)), blocked(std::move(blocked)) {}

  bool is_alone() const { return config.world_size == 1 && !config.launched; }

  bool has_meeting_place() const { return config.master_port != 0 || !config.job_name.empty(); }

  void throw_if_failed() const {
    if (!joined.load(std::memory_order_acquire) || !envoy->is_dismissed()) return;
    if (const std::optional<Verdict> verdict = envoy->verdict()) verdict->raise();
  }

  const JobConfig config;
  const BlockingHook blocked;
  const unsigned generation = fork_generation();
  Logbook logbook{config.world_size};
  std::atomic<bool> joined = false, left = false;

  std::mutex joining;
  Embedder embedder;
  std::optional<std::string> address;
  std::vector<int> machines;
  std::unique_ptr<Coordinator> coordinator;
  std::unique_ptr<Envoy> envoy;
};

Member::Member(JobConfig config, BlockingHook blocked)
    : state_(std::make_unique<State>(std::move(config), std::move(blocked))) {
  const JobConfig& own = state_->config;
  if (own.profile.empty()) return;
  timeline_ = std::make_unique<Timeline>(own.profile, own.rank, own.world_size);
}

Member::~Member() {
  if (state_->generation != fork_generation()) {
    // The threads were not forked with us, and the connections are the parent's.
    [[maybe_unused]] const State* abandoned = state_.release();
    return;
  }
  try {
    const bool unwinding = std::uncaught_exceptions() > 0;
    leave(unwinding ? Parting{Parting::Kind::kRaised, "a C++ exception"} : Parting{});
  } catch (const std::exception& error) {
    log_event(text("rank {} could not leave its job: {}", config().rank, error.what()));
  }
}

const JobConfig& Member::config() const { return state_->config; }

bool Member::is_bystander() const {
  return state_->config.is_child || state_->generation != fork_generation();
}

void Member::embed(Embedder embedder) {
  const std::lock_guard lock(state_->joining);
  state_->embedder = std::move(embedder);
}

void Member::join() {
  State& state = *state_;
  if (is_bystander()) {
    fail(
        "this process is a child of rank {}, and has local tensors only; use global tensors in the "
        "rank itself",
        state.config.rank);
  }
  if (state.joined.load(std::memory_order_acquire) || state.is_alone() || state.left) return;
  const std::lock_guard lock(state.joining);
  if (state.joined) return;
  if (state.config.master_address.empty()) {
    fail("the ranks are on several machines, so set MASTER_ADDR to the one that has rank 0");
  }
  if (!state.has_meeting_place()) {
    fail("WORLD_SIZE is {} but MASTER_PORT is not set; start the job with `plait launch`",
         state.config.world_size);
  }
  if (state.config.rank == 0 && !state.config.launched) {
    const auto warn = [print = state.embedder.print](const std::string& warning) {
      if (print) print(warning, true);
    };
    state.coordinator = std::make_unique<Coordinator>(state.config, Coordinator::Callbacks{warn});
  }
  state.envoy = std::make_unique<Envoy>(state.config, state.logbook, state.embedder);
  if (state.address) state.envoy->publish(*state.address);
  state.joined.store(true, std::memory_order_release);
}

void Member::save_timeline() {
  try {
    timeline_->save();
  } catch (const Error& error) {
    // The job's own result matters more.
    write_all(STDERR_FILENO, text("plait: {}\n", error.what()));
  }
}

std::optional<Verdict> Member::leave(const Parting& parting) {
  State& state = *state_;
  if (is_bystander()) return std::nullopt;
  if (timeline_ && !state.left) save_timeline();
  // A launcher sees a rank finish for itself; without one, the others have to be told.
  const bool has_news = parting.kind != Parting::Kind::kFinished || !state.config.launched;
  if (has_news && state.has_meeting_place()) join();
  const bool had_left = state.left.exchange(true);
  if (!state.joined) return std::nullopt;
  if (had_left) return state.envoy->verdict();

  const auto close = [&] {
    state.envoy->stop();
    state.coordinator.reset();
  };
  try {
    state.envoy->part(parting);
    while (!state.envoy->is_dismissed()) block([&] { state.envoy->await_dismissal(); });
    // Without a verdict of its own, the coordinator that failed us has nothing more to tell.
    bool over = !state.coordinator || (state.envoy->verdict() && !state.coordinator->verdict());
    while (!over) block([&] { over = state.coordinator->await_end(); });
  } catch (...) {
    block(close);
    throw;
  }
  block(close);
  return state.envoy->verdict();
}

void Member::record(const OpRecord& record) {
  join();
  if (state_->is_alone()) return;
  state_->throw_if_failed();
  state_->logbook.record(record);
}

void Member::record_save(const std::string& draft, bool is_writing) {
  if (is_bystander()) return;
  state_->logbook.record_save(draft, is_writing);
  if (state_->joined.load(std::memory_order_acquire)) state_->envoy->pulse_now();
}

const std::vector<int>& Member::machines() {
  State& state = *state_;
  if (const std::lock_guard lock(state.joining); !state.machines.empty()) return state.machines;
  std::vector<int> machines;
  for (int node = 0; node < std::ssize(config().node_sizes); ++node) {
    machines.insert(machines.end(), config().node_sizes[node], node);
  }
  if (machines.empty() && config().node_count != 1 && config().world_size > 1) {
    machines = await_news<Surroundings>(*this, [&] {
                 return state.envoy->surroundings(kBlockingSlice);
               }).machines;
  }
  machines.resize(config().world_size);
  const std::lock_guard lock(state.joining);
  if (state.machines.empty()) state.machines = std::move(machines);
  return state.machines;
}

int Member::machine_count() {
  return config().node_count > 0 ? config().node_count : std::ranges::max(machines()) + 1;
}

std::string Member::data_address() {
  const std::string& master = config().master_address;
  if (machine_count() == 1) return is_ipv6(master) && names_loopback(master) ? "::1" : "127.0.0.1";
  const std::string own = await_news<Surroundings>(*this, [&] {
                            return state_->envoy->surroundings(kBlockingSlice);
                          }).own_address;
  return config().interface.empty() ? own : interface_address(config().interface, own);
}

Secret Member::data_key() {
  State& state = *state_;
  join();
  if (!state.joined) fail("rank {} is in no job that has data ports", config().rank);
  // It is asked for in the middle of a transfer, whose own wait must stay on record if it can.
  if (const std::optional<Secret> key = state.envoy->data_key({})) return *key;
  return await_news<Secret>(*this, [&] { return state.envoy->data_key(kBlockingSlice); });
}

void Member::require_job() {
  join();
  state_->throw_if_failed();
  if (state_->left) fail("rank {} has already left its job, as it is exiting", config().rank);
}

void Member::publish(const std::string& address) {
  const std::lock_guard lock(state_->joining);
  state_->address = address;
  if (state_->joined) state_->envoy->publish(address);
}

std::optional<std::string> Member::address_of(int peer) {
  require_job();
  return state_->envoy->address_of(peer);
}

uint64_t Member::record_send(int peer, const TransferLabel& label) {
  return state_->logbook.record_send(peer, label);
}

uint64_t Member::record_receipt(int peer) { return state_->logbook.record_receipt(peer); }

void Member::wait(const TransferLabel& label, std::span<const Awaited> awaited,
                  const std::function<void()>& sleep) {
  require_job();
  state_->logbook.record_wait(label, awaited);
  block(sleep);
}

void Member::record_progress() { state_->logbook.record_progress(); }

void Member::block(const std::function<void()>& sleep) const {
  state_->blocked ? state_->blocked(sleep) : sleep();
}

void Member::report(const Mismatch& mismatch) {
  require_job();
  state_->envoy->report(mismatch);
  while (true) {
    block([&] { state_->envoy->await_dismissal(); });
    require_job();
  }
}

}  // namespace plait
