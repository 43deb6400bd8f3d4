#include "control/rank/heartbeat_client.h"

#include <unistd.h>

#include <condition_variable>
#include <future>
#include <thread>
#include <unordered_map>

#include "control/net/network.h"
#include "control/report/report.h"
#include "control/text.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {
namespace {

class RpcHeartbeatClient final : public HeartbeatClient {
 public:
  RpcHeartbeatClient(const JobConfig& config, const FlightRecorder& flight_recorder,
                     ProgramCallbacks program_callbacks)
      : config_(config),
        flight_recorder_(flight_recorder),
        program_callbacks_(std::move(program_callbacks)),
        destination_(Destination::of(config, config.launched ? Destination::Patience::kNone
                                                             : Destination::Patience::kForServer)),
        client_(std::make_unique<RpcClient>(
            destination_, [this](const wire::Notice* notice) { hear(notice); },
            [this](const Connection& connection) { introduce(connection); })) {
    thread_ = std::thread([this] { serve(); });
  }

  ~RpcHeartbeatClient() override { stop(); }

  void publish(const std::string& address) override {
    wire::Request request;
    request.set_publish_address(address);
    send(std::move(request));
  }

  std::optional<std::string> address_of(int peer) override {
    {
      const std::lock_guard lock(mutex_);
      const auto [entry, is_new] = addresses_.try_emplace(peer);
      if (!is_new) return entry->second;
    }
    wire::Request request;
    request.set_ask_address_of(peer);
    send(std::move(request));
    return std::nullopt;
  }

  std::optional<Secret> data_key(Clock::duration limit) override {
    return awaited(data_key_, limit);
  }
  std::optional<Topology> topology(Clock::duration limit) override {
    return awaited(topology_, limit);
  }

  void report(const Mismatch& mismatch) override {
    wire::Request request;
    wire::Mismatch& words = *request.mutable_mismatch();
    const auto name = [&](wire::MessageName& message, int sender, uint64_t sequence) {
      message.set_sender(sender);
      message.set_receiver(config_.rank);
      message.set_sequence(sequence);
    };
    name(*words.mutable_message(), mismatch.sender, mismatch.sequence);
    if (mismatch.first_sender >= 0) {
      name(*words.mutable_adopted_from(), mismatch.first_sender, mismatch.first_sequence);
    }
    describe(mismatch.expected, *words.mutable_expected());
    words.set_expected_bytes(mismatch.expected_bytes);
    words.set_sent_bytes(mismatch.sent_bytes);
    send(std::move(request));
  }

  void notify_exit(const ExitNotice& exit_notice) override {
    wire::Request request;
    wire::ExitNotice& words = *request.mutable_exit_notice();
    words.set_kind(static_cast<wire::ExitNotice::Kind>(exit_notice.kind));
    words.set_message(exit_notice.message);
    words.set_traceback(exit_notice.traceback);
    words.set_status(exit_notice.status);
    flight_recorder_.write(*words.mutable_heartbeat());
    {
      const std::lock_guard lock(mutex_);
      exit_notice_ = exit_notice;
      parted_at_ = Clock::now();
    }
    send(std::move(request));
  }

  void heartbeat_now() override {
    const std::lock_guard lock(mutex_);
    is_heartbeat_due_ = true;
    if (client_) client_->wake();
  }

  void await_session_end() override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kBlockingSlice, [&] { return session_over_.load(); });
  }

  std::optional<JobResult> job_result() const override {
    const std::lock_guard lock(mutex_);
    return job_result_;
  }

  void stop() override {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      if (client_) client_->wake();
    }
    thread_.join();
    if (location_.valid()) location_.wait();
    // Each rank that was started by hand may have a terminal of its own, and so needs a line.
    if (job_result_ && job_result_->kind != JobResult::Kind::kAbort && printing_rank_ >= 0 &&
        printing_rank_ != config_.rank &&
        (job_result_->exception.empty() || exit_notice_.message != job_result_->exception)) {
      print(text("{} (rank {} has the report)",
                 job_result_->report.substr(0, job_result_->report.find('\n')), printing_rank_));
    }
  }

 private:
  void send(wire::Request request) {
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(request));
    if (client_) client_->wake();
  }

  template <class News>
  std::optional<News> awaited(const std::optional<News>& news, Clock::duration limit) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [&] { return news || session_over_; });
    return news;
  }

  template <class News>
  void learn(std::optional<News>& news, News value) {
    const std::lock_guard lock(mutex_);
    news = std::move(value);
    changed_.notify_all();
  }

  void introduce(const Connection& connection) {
    token_ = connection.token;
    own_address_ = connection.near_address;
    wire::Request request;
    wire::Hello& hello = *request.mutable_hello();
    hello.set_rank(config_.rank);
    hello.set_world_size(config_.world_size);
    hello.set_host(host_name());
    hello.set_pid(getpid());
    hello.set_heartbeat_seconds(config_.heartbeat_seconds);
    hello.set_timeout_seconds(config_.timeout_seconds);
    hello.set_warning_seconds(config_.warning_seconds);
    hello.set_version(version());
    hello.set_string_hash(program_callbacks_.string_hash);
    hello.set_job_name(config_.job_name);
    if (config_.node_count != 1) hello.set_machine(machine_identity() + " " + config_.node_name);
    hello.set_own_address(connection.near_address);
    hello.set_master_address(connection.far_address);
    client_->send(std::move(request));
  }

  void serve() {
    const auto period = heartbeat_period(config_.heartbeat_seconds, config_.world_size);
    Clock::time_point last_turn = Clock::now(), next_heartbeat = last_turn + period;
    while (!session_over_ && forward_outbox()) {
      client_->poll(std::chrono::ceil<std::chrono::milliseconds>(
          std::max(next_heartbeat - Clock::now(), Clock::duration::zero())));
      const Clock::time_point now = Clock::now();
      if (heard_at_ && now - std::max(last_turn, next_heartbeat) > kSuspension) heard_at_ = now;
      last_turn = now;
      if (!is_heartbeat_due_.exchange(false) && now < next_heartbeat) continue;
      next_heartbeat = now + period;
      wire::Request request;
      flight_recorder_.write(*request.mutable_heartbeat());
      watch_coordinator(request.heartbeat(), now);
      if (!client_->is_backed_up()) client_->send(std::move(request));
    }
    std::unique_lock lock(mutex_);
    const std::unique_ptr<RpcClient> closing = std::move(client_);
    lock.unlock();
  }

  /// Returns false when it is time to stop.
  bool forward_outbox() {
    const std::lock_guard lock(mutex_);
    for (wire::Request& request : std::exchange(outbox_, {})) client_->send(std::move(request));
    return !stopping_;
  }

  /// Nobody else can tell this rank that the coordinator is gone or never came.
  void watch_coordinator(const wire::Heartbeat& heartbeat, Clock::time_point now) {
    if (heard_at_) {
      if (!config_.launched && seconds_between(*heard_at_, now) > config_.heartbeat_seconds) {
        lose_rank_0(silence_for(config_.heartbeat_seconds));
      }
      return;
    }
    const double waited = heartbeat.wait().seconds();
    const std::string absence = text("rank {} has waited {:.0f} s for rank 0 to open {}",
                                     config_.rank, waited, destination_);
    if (waited > config_.timeout_seconds) {
      return give_up(absence + ", which is the limit (PLAIT_TIMEOUT_SECONDS)");
    }
    if (waited > (warnings_ + 1) * config_.warning_seconds) {
      ++warnings_;
      print("plait: warning: " + absence);
    }
    std::unique_lock lock(mutex_);
    if (config_.launched || !parted_at_ || now < *parted_at_ + kLinger) return;
    const ExitNotice exit_notice = exit_notice_;
    lock.unlock();
    part_alone(exit_notice);
  }

  void part_alone(const ExitNotice& exit_notice) {
    if (exit_notice.kind == ExitNotice::Kind::kFinished) return end_session(std::nullopt);
    if (exit_notice.kind == ExitNotice::Kind::kAborted) {
      return tell({JobResult::Kind::kAbort, exit_notice.message, exit_notice.status});
    }
    tell({JobResult::Kind::kPeerFailure,
          text("plait: rank {} raised {}\nTraceback (most recent call last):\n{}", config_.rank,
               exit_notice.message, exit_notice.traceback),
          std::max(exit_notice.status, 1)});
  }

  void hear(const wire::Notice* notice) {
    if (session_over_) return;
    if (notice == nullptr) return explain_hang_up();
    heard_at_ = Clock::now();
    if (notice->has_address()) {
      const std::lock_guard lock(mutex_);
      addresses_[notice->address().rank()] = notice->address().address();
    } else if (notice->has_welcome()) {
      learn(data_key_, sign(token_, {"data", notice->welcome()}));
    } else if (notice->has_machines()) {
      const wire::Machines& machines = notice->machines();
      // The coordinator's own machine may know its name as a loopback address.
      const bool is_inner = is_loopback(own_address_) && !machines.outer_address().empty();
      learn(topology_, {{machines.of_ranks().begin(), machines.of_ranks().end()},
                        is_inner ? machines.outer_address() : own_address_});
    } else if (notice->has_dump_request()) {
      answer(notice->dump_request());
    } else if (notice->has_released()) {
      end_session(std::nullopt);
    } else if (notice->has_job_result()) {
      const JobResult job_result = job_result_in(notice->job_result());
      printing_rank_ = notice->job_result().printing_rank();
      printing_rank_ == config_.rank ? tell(job_result) : end_session(job_result);
    }
  }

  void explain_hang_up() {
    const std::string& failure = client_->failure();
    if (!failure.empty() &&
        (client_->was_refused() || !config_.launched || config_.node_count > 1)) {
      tell({JobResult::Kind::kPeerFailure,
            text("plait: rank {} cannot join: {}", config_.rank, failure)});
    } else if (!config_.launched) {
      lose_rank_0("its process ended without leaving the job");
    } else if (config_.node_count == 1) {
      give_up("the launcher has gone");
    } else {
      // This rank's own launcher says so, once for all its ranks.
      end_session(JobResult{JobResult::Kind::kPeerFailure, "plait: node 0 was lost"});
    }
  }

  void lose_rank_0(const std::string& how) {
    const std::string where =
        config_.node_count == 1 ? "" : "; it ran on " + config_.master_address;
    give_up(text("rank 0 was lost: {}{}", how, where));
  }

  void answer(const wire::DumpRequest& dump_request) {
    wire::Request request;
    wire::Dump& dump = *request.mutable_dump();
    dump.set_dump_request(dump_request.number());
    const RankLocation rank_location = locate();
    dump.set_line(rank_location.line);
    dump.set_traceback(rank_location.traceback);
    flight_recorder_.write(dump_request, dump);
    client_->send(std::move(request));
  }

  /// On another thread, as the heartbeat must not stop while a callback blocks.
  RankLocation locate() {
    const auto is_ready = [&](std::chrono::milliseconds limit) {
      return location_.wait_for(limit) == std::future_status::ready;
    };
    if (!program_callbacks_.locate || (location_.valid() && !is_ready({}))) return {};
    location_ = std::async(std::launch::async, program_callbacks_.locate);
    const auto limit = std::min(kLocateLimit, 2 * heartbeat_period(config_.heartbeat_seconds, 1));
    return is_ready(limit) ? location_.get() : RankLocation{};
  }

  void give_up(const std::string& cause) {
    if (session_over_) return;
    wire::Heartbeat heartbeat;
    flight_recorder_.write(heartbeat);
    tell({JobResult::Kind::kPeerFailure, lone_report(cause, config_.rank, heartbeat)});
  }

  /// At once, for the rank itself may be busy for a long time yet.
  void tell(const JobResult& job_result) {
    print(job_result.report, job_result.status != 0);
    end_session(job_result);
  }

  void print(const std::string& message, bool is_error = true) const {
    if (program_callbacks_.print) program_callbacks_.print(message, is_error);
  }

  void end_session(std::optional<JobResult> job_result) {
    const std::lock_guard lock(mutex_);
    job_result_ = std::move(job_result);
    session_over_ = true;
    changed_.notify_all();
  }

  const JobConfig config_;
  const FlightRecorder& flight_recorder_;
  const ProgramCallbacks program_callbacks_;
  const Destination destination_;
  std::atomic<bool> is_heartbeat_due_ = false;

  // The heartbeat client's thread alone uses these until it has ended.
  std::optional<Clock::time_point> heard_at_;
  std::future<RankLocation> location_;
  std::string token_, own_address_;
  int warnings_ = 0;
  int printing_rank_ = -1;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<RpcClient> client_;
  std::vector<wire::Request> outbox_;
  std::unordered_map<int, std::optional<std::string>> addresses_;
  std::optional<Secret> data_key_;
  std::optional<Topology> topology_;
  ExitNotice exit_notice_;
  std::optional<Clock::time_point> parted_at_;
  std::optional<JobResult> job_result_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<HeartbeatClient> HeartbeatClient::start(const JobConfig& config,
                                                        const FlightRecorder& flight_recorder,
                                                        ProgramCallbacks program_callbacks) {
  return std::make_unique<RpcHeartbeatClient>(config, flight_recorder,
                                              std::move(program_callbacks));
}

}  // namespace plait
