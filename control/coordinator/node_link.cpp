#include "control/coordinator/node_link.h"

#include <unistd.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "control/net/rpc.h"
#include "control/text.h"
#include "control/timing.h"
#include "control/wire.pb.h"
#include "core/error.h"

namespace plait {
namespace {

/// Nodes that start together are all there by then, and nothing need be said.
constexpr double kFirstNoticeSeconds = 2;

class RpcNodeLink final : public NodeLink {
 public:
  RpcNodeLink(JobConfig config, int node_rank, Attempt proposed, Callbacks callbacks, bool is_quiet)
      : config_(std::move(config)),
        node_rank_(node_rank),
        proposed_(std::move(proposed)),
        callbacks_(std::move(callbacks)),
        is_quiet_(is_quiet),
        destination_(Destination::of(config_, proposed_.restarts > 0
                                                  ? Destination::Patience::kForNetwork
                                                  : Destination::Patience::kForServer)) {
    call();
    thread_ = std::thread([this] { serve(); });
  }

  ~RpcNodeLink() override {
    end(std::nullopt);
    thread_.join();
  }

  void process_started(int rank, int pid) override {
    tell(rank, [&](wire::Process& process) { process.set_started_as(pid); });
  }

  void process_stopped(int rank, bool stopped) override {
    tell(rank, [&](wire::Process& process) { process.set_stopped(stopped); });
  }

  void process_ended(int rank, ProcessEnd end) override {
    tell(rank, [&](wire::Process& process) {
      end.signal != 0 ? process.set_killed_by(end.signal) : process.set_exited_with(end.status);
    });
  }

  std::optional<Attempt> attempt() const override {
    const std::lock_guard lock(mutex_);
    return attempt_;
  }

  bool await_end() override {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kBlockingSlice, [&] { return over_; });
  }

  std::optional<JobResult> job_result() const override {
    const std::lock_guard lock(mutex_);
    return job_result_;
  }

 private:
  void tell(int rank, const std::function<void(wire::Process&)>& describe) {
    wire::Request request;
    request.mutable_process()->set_rank(rank);
    describe(*request.mutable_process());
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(request));
    if (client_) client_->wake();
  }

  void call() {
    replace_client(std::make_unique<RpcClient>(
        destination_, [this](const wire::Notice* notice) { hear(notice); },
        [this](const Connection& connection) { introduce(connection); }));
    destination_.patience = Destination::Patience::kForNetwork;
    heard_at_.reset();
    has_hung_up_ = false;
    absent_ = {0};
  }

  void replace_client(std::unique_ptr<RpcClient> client) {
    const std::lock_guard lock(mutex_);
    client_.swap(client);
  }

  void introduce(const Connection& connection) {
    wire::Request request;
    wire::Node& hello = *request.mutable_node();
    hello.set_node_rank(node_rank_);
    hello.mutable_node_sizes()->Add(config_.node_sizes.begin(), config_.node_sizes.end());
    hello.set_version(version());
    hello.set_host(host_name());
    hello.set_pid(getpid());
    hello.set_own_address(connection.near_address);
    hello.set_master_address(connection.far_address);
    hello.set_restarts(proposed_.restarts);
    hello.set_max_restarts(proposed_.max_restarts);
    hello.set_hash_seed(proposed_.hash_seed);
    client_->send(std::move(request));
    heard_at_ = Clock::now();
  }

  void serve() {
    const auto period = heartbeat_period(config_.heartbeat_seconds, config_.node_count);
    Clock::time_point last_turn = Clock::now(), next_heartbeat = last_turn;
    while (forward_outbox()) {
      client_->poll(kBlockingSlice);
      const Clock::time_point now = Clock::now();
      if (heard_at_ && now - last_turn > kSuspension) heard_at_ = now;
      last_turn = now;
      if (heard_at_ && now >= next_heartbeat && !client_->is_backed_up()) {
        next_heartbeat = now + period;
        wire::Request request;
        request.mutable_heartbeat();
        client_->send(std::move(request));
      }
      const bool is_silent =
          heard_at_ && seconds_between(*heard_at_, now) > config_.heartbeat_seconds;
      attempt_ ? watch_node_0(is_silent) : watch_gathering(is_silent, now);
    }
    replace_client(nullptr);
  }

  /// Returns false when it is time to stop.
  bool forward_outbox() {
    const std::lock_guard lock(mutex_);
    for (wire::Request& request : std::exchange(outbox_, {})) client_->send(std::move(request));
    return !over_;
  }

  void watch_gathering(bool is_silent, Clock::time_point now) {
    if (!client_->failure().empty()) {
      return give_up(text("node {} cannot join: {}", node_rank_, client_->failure()));
    }
    // That was the coordinator of an earlier attempt, or node 0 is being replaced.
    if (has_hung_up_ || is_silent) call();
    const std::string whom = absent_.empty() ? "the last attempt to end" : name_nodes(absent_);
    const double waited = seconds_between(began_at_, now);
    if (waited > config_.timeout_seconds) {
      return give_up(
          text("node {} has waited {:.0f} s for {}, which is the limit "
               "(PLAIT_TIMEOUT_SECONDS); the job meets at {}",
               node_rank_, waited, whom, destination_));
    }
    const double pause = whom == announced_
                             ? config_.warning_seconds
                             : std::min(kFirstNoticeSeconds, config_.warning_seconds);
    if (is_quiet_ || seconds_between(announced_at_, now) < pause || is_over()) return;
    announced_ = whom;
    announced_at_ = now;
    callbacks_.on_warning(text("plait: waiting for {}; the job meets at {}", whom, destination_));
  }

  void watch_node_0(bool is_silent) {
    if (!has_hung_up_ && !is_silent) return;
    give_up(text("node 0 ({}) was lost to node {}: {}", config_.master_address, node_rank_,
                 is_silent ? silence_for(config_.heartbeat_seconds) : "its launcher has gone"));
  }

  void hear(const wire::Notice* notice) {
    if (notice == nullptr) return void(has_hung_up_ = true);
    heard_at_ = Clock::now();
    if (notice->has_missing_nodes()) {
      absent_.assign(notice->missing_nodes().nodes().begin(),
                     notice->missing_nodes().nodes().end());
    } else if (notice->has_start()) {
      const wire::Start& start = notice->start();
      const std::lock_guard lock(mutex_);
      attempt_ = {start.attempt(), start.restarts(), start.max_restarts(), start.hash_seed()};
    } else if (notice->has_released()) {
      end(std::nullopt);
    } else if (notice->has_job_result()) {
      const JobResult job_result = job_result_in(notice->job_result());
      if (!is_quiet_ && !is_over()) callbacks_.on_job_result(job_result);
      end(job_result);
    }
  }

  void give_up(const std::string& cause) {
    const JobResult job_result{JobResult::Kind::kPeerFailure, "plait: " + cause};
    if (!is_over()) callbacks_.on_job_result(job_result);
    end(job_result);
  }

  bool is_over() const {
    const std::lock_guard lock(mutex_);
    return over_;
  }

  void end(std::optional<JobResult> job_result) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(over_, true)) return;
    job_result_ = std::move(job_result);
    changed_.notify_all();
    if (client_) client_->wake();
  }

  const JobConfig config_;
  const int node_rank_;
  const Attempt proposed_;
  const Callbacks callbacks_;
  const bool is_quiet_;

  // The link's thread alone uses these.
  Destination destination_;
  const Clock::time_point began_at_ = Clock::now();
  Clock::time_point announced_at_ = began_at_;
  std::optional<Clock::time_point> heard_at_;
  bool has_hung_up_ = false;
  std::vector<int> absent_;
  std::string announced_;

  // It alone changes `client_` and `attempt_`, and so reads them without the lock.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<RpcClient> client_;
  std::vector<wire::Request> outbox_;
  std::optional<Attempt> attempt_;
  std::optional<JobResult> job_result_;
  bool over_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<NodeLink> NodeLink::start(const JobConfig& config, int node_rank,
                                          const Attempt& proposed, Callbacks callbacks,
                                          bool leaves_news_to_node_0) {
  return std::make_unique<RpcNodeLink>(config, node_rank, proposed, std::move(callbacks),
                                       leaves_news_to_node_0);
}

}  // namespace plait
