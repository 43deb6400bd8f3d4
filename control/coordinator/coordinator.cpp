#include "control/coordinator/coordinator.h"

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>

#include "control/coordinator/background_saves.h"
#include "control/coordinator/node_rendezvous.h"
#include "control/log.h"
#include "control/net/secret.h"
#include "control/report/diagnosis.h"
#include "control/report/report.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {

using namespace std::chrono_literals;

class Coordinator::State {
 public:
  State(const JobConfig& config, Callbacks callbacks)
      : config_(config),
        callbacks_(std::move(callbacks)),
        table_(config.world_size),
        server_(
            config, [this](CallId call, wire::Request* request) { handle(call, request); },
            [this](const std::string& address) { notice_wrong_token(address); }),
        node_rendezvous_(config_, server_, [this](const std::string& refusal) { warn(refusal); }) {
    for (int rank = 0; rank < config.world_size; ++rank) absent_.insert(absent_.end(), rank);
    for (RankState& rank_state : table_) {
      rank_state.hello.set_host(host_name());
      rank_state.hello.set_heartbeat_seconds(config.heartbeat_seconds);
    }
    log_event(text("the coordinator of {} ranks listens on port {}", config.world_size, port()));
    thread_ = std::thread([this] { serve(); });
  }

  ~State() {
    post([this] { stopping_ = true; });
    thread_.join();
  }

  int port() const { return server_.port(); }

  /// Runs `task` on the coordinator's thread, which alone touches the rank table.
  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    server_.wake();
  }

  void process_started(int rank, int pid) {
    if (!table_[rank].joined) table_[rank].hello.set_pid(pid);
  }

  void process_stopped(int rank, bool stopped) {
    RankState& rank_state = table_[rank];
    rank_state.stopped = stopped;
    if (!rank_state.joined || rank_state.released || !stopped) rank_state.heard_at = Clock::now();
  }

  void process_ended(int rank, ProcessEnd end) {
    RankState& rank_state = table_[rank];
    if (!rank_state.has_left()) rank_state.left_at = Clock::now();
    rank_state.end = end;
    if (end.code() != 0) accuse({Fault::Kind::kEnded, rank});
  }

  bool await_end() {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kBlockingSlice, [&] { return over_; });
  }

  std::optional<JobResult> job_result() const {
    const std::lock_guard lock(mutex_);
    return job_result_;
  }

 private:
  void serve() {
    const auto period = std::min(heartbeat_period(config_.heartbeat_seconds, 1), kBlockingSlice);
    Clock::time_point last_turn = Clock::now(), next_review = last_turn;
    for (bool is_reviewed = true; !stopping_;) {
      server_.poll(is_reviewed ? period : 1ms);
      for (const auto& task : take_tasks()) task();
      const Clock::time_point now = Clock::now();
      if (now - last_turn > kSuspension) {
        for (RankState& rank_state : table_) rank_state.heard_at = now;
        node_rendezvous_.reset_deadlines(now);
      }
      last_turn = now;
      // A review reads all ranks, so one for each message would cost the square of their number.
      is_reviewed = now >= next_review;
      if (!is_reviewed) continue;
      review(now);
      next_review = now + std::min<Clock::duration>(config_.world_size * 5us, period);
    }
  }

  void warn(const std::string& words) const {
    if (callbacks_.on_warning) callbacks_.on_warning("plait: warning: " + words);
  }

  /// On the listener's thread. It may be the machine that everyone waits for, or else a stranger.
  void notice_wrong_token(const std::string& address) {
    constexpr size_t kMostWarnings = 8;
    if (config_.node_count == 1 || refused_.size() == kMostWarnings) return;
    if (!refused_.insert(address).second) return;
    const std::lock_guard lock(mutex_);
    tasks_.emplace_back(
        [this, address] { warn(text("{} was refused, as it has another job token", address)); });
  }

  std::vector<std::function<void()>> take_tasks() {
    const std::lock_guard lock(mutex_);
    return std::exchange(tasks_, {});
  }

  void handle(CallId call, wire::Request* request) {
    if (const auto known = rank_of_.find(call); known != rank_of_.end()) {
      const int rank = known->second;
      if (request != nullptr) return hear(rank, *request);
      rank_of_.erase(known);
      table_[rank].call = 0;
      table_[rank].disconnected_at = Clock::now();
      log_event(text("rank {} has disconnected", rank));
    } else if (node_rendezvous_.hear(call, request)) {
      if (request != nullptr && request->has_process()) take_news(call, request->process());
    } else if (request != nullptr && request->has_hello()) {
      admit(call, request->hello());
    } else if (request != nullptr && request->has_node()) {
      node_rendezvous_.apply(call, request->node());
    } else if (request != nullptr && request->has_ask_status()) {
      asking_for_status_.push_back(call);
      if (!dumps_requested_at_) request_dumps();
    }
  }

  void take_news(CallId call, const wire::Process& process) {
    const int rank = process.rank();
    if (!node_rendezvous_.has_started_rank(call, rank)) return;
    if (process.has_started_as()) return process_started(rank, process.started_as());
    if (process.has_stopped()) return process_stopped(rank, process.stopped());
    process_ended(rank, {process.exited_with(), process.killed_by()});
  }

  /// Empty if the rank may join.
  std::string objection_to(const wire::Hello& hello) const {
    if (hello.version() != version()) {
      return text("it has plait {}, but the job has {}", hello.version(), version());
    }
    if (hello.job_name() != config_.job_name) {
      return "it belongs to an earlier attempt or to another job";
    }
    if (hello.world_size() != config_.world_size || !is_rank(hello.rank())) {
      return text("it has WORLD_SIZE {}, but the job has {} ranks", hello.world_size(),
                  config_.world_size);
    }
    const RankState& rank_state = table_[hello.rank()];
    if (!rank_state.joined) return "";
    return text("process {} on {} has already joined as that rank", rank_state.hello.pid(),
                rank_state.hello.host());
  }

  void admit(CallId call, const wire::Hello& hello) {
    const int rank = hello.rank();
    if (const std::string refusal = objection_to(hello); !refusal.empty()) {
      if (config_.node_count != 1) {
        warn(text("rank {} on {} cannot join the job: {}", rank, hello.host(), refusal));
      }
      const std::string report =
          text("plait: rank {} cannot join the job at port {}: {}", rank, port(), refusal);
      return server_.send(call, notice_of({JobResult::Kind::kPeerFailure, report, 1}, rank));
    }
    RankState& rank_state = table_[rank];
    rank_state.joined = true;
    rank_state.hello = hello;
    *rank_state.hello.mutable_host() += node_rendezvous_.suffix_for(rank);
    rank_state.call = call;
    rank_state.heard_at = Clock::now();
    rank_of_[call] = rank;
    absent_.erase(rank);
    log_event(text("rank {} has joined: process {} on {}", rank, hello.pid(), hello.host()));
    wire::Notice notice;
    notice.set_welcome(std::string(bytes_of(salt_)));
    server_.send(call, ending_.value_or(notice));
    if (!config_.node_sizes.empty()) {
      notice.mutable_machines()->set_outer_address(node_rendezvous_.outer_address());
      server_.send(call, notice);
    } else if (config_.node_count != 1 && absent_.empty()) {
      tell_machines();
    }
    if (dumps_requested_at_) ask(rank);
  }

  void tell_machines() {
    wire::Notice notice;
    wire::Machines& machines = *notice.mutable_machines();
    std::unordered_map<std::string, int> numbers;
    for (const RankState& rank_state : table_) {
      const wire::Hello& hello = rank_state.hello;
      machines.add_of_ranks(numbers.try_emplace(hello.machine(), numbers.size()).first->second);
      if (!is_loopback(hello.own_address())) machines.set_outer_address(hello.master_address());
    }
    for (const RankState& rank_state : table_) server_.send(rank_state.call, notice);
  }

  void hear(int rank, wire::Request& request) {
    RankState& rank_state = table_[rank];
    if (request.has_heartbeat()) {
      take_heartbeat(rank_state, request.heartbeat());
      wire::Notice answer;
      answer.set_alive(true);
      server_.send(rank_state.call, answer);
    } else if (request.has_publish_address()) {
      rank_state.address = request.publish_address();
      for (int asker : std::exchange(rank_state.wanted_by, {})) send_address(rank, asker);
    } else if (request.has_ask_address_of() && is_rank(request.ask_address_of())) {
      send_address(request.ask_address_of(), rank);
    } else if (request.has_mismatch() && is_rank(request.mismatch().message().sender()) &&
               is_rank(request.mismatch().adopted_from().sender())) {
      accuse({.kind = Fault::Kind::kMismatch, .rank = rank, .mismatch = request.mismatch()});
    } else if (request.has_dump()) {
      take_heartbeat(rank_state, request.dump().heartbeat());
      rank_state.dump = std::move(*request.mutable_dump());
    } else if (request.has_exit_notice()) {
      take_heartbeat(rank_state, request.exit_notice().heartbeat());
      rank_state.left_at = Clock::now();
      rank_state.exit_notice = request.exit_notice();
      if (rank_state.exit_notice->kind() == wire::ExitNotice::RAISED)
        accuse({Fault::Kind::kRaised, rank});
      if (rank_state.exit_notice->kind() == wire::ExitNotice::ABORTED)
        accuse({Fault::Kind::kAborted, rank});
    }
  }

  bool is_rank(int rank) const { return rank >= 0 && rank < config_.world_size; }

  void take_heartbeat(RankState& rank_state, const wire::Heartbeat& heartbeat) const {
    const auto names_a_rank = [&](const auto& item) { return is_rank(item.peer()); };
    const wire::Wait &wait = heartbeat.wait(), &before = rank_state.heartbeat.wait();
    if (!std::ranges::all_of(heartbeat.traffic(), names_a_rank) ||
        !std::ranges::all_of(wait.awaited(), names_a_rank) ||
        (heartbeat.has_wait() && wait.awaited().empty())) {
      return;
    }
    const Clock::time_point now = Clock::now();
    if (wait.episode() != before.episode()) {
      rank_state.stuck_since = now;
    } else if (wait.polls() > before.polls()) {
      rank_state.polled_after = rank_state.heard_at;
    }
    rank_state.heard_at = now;
    rank_state.heartbeat = heartbeat;
    if (wait.call().kind() == kRendezvous) name_absent_ranks(rank_state.heartbeat);
  }

  /// The rank cannot know whom it waits for.
  void name_absent_ranks(wire::Heartbeat& heartbeat) const {
    constexpr int kMostNamed = 32;
    if (absent_.empty()) return heartbeat.clear_wait();
    wire::Wait& wait = *heartbeat.mutable_wait();
    wait.clear_awaited();
    for (const int rank : absent_) {
      if (wait.awaited_size() == kMostNamed) break;
      wait.add_awaited()->set_peer(rank);
    }
  }

  void send_address(int rank, int asker) {
    if (!table_[rank].address) return table_[rank].wanted_by.push_back(asker);
    wire::Notice notice;
    notice.mutable_address()->set_rank(rank);
    notice.mutable_address()->set_address(*table_[rank].address);
    server_.send(table_[asker].call, notice);
  }

  /// Only the first fault counts; what follows from it is no news.
  void accuse(Fault fault) {
    if (fault_) return;
    fault_ = std::move(fault);
    request_dumps();
  }

  void request_dumps() {
    dumps_requested_at_ = Clock::now();
    ++dump_requests_;
    for (int rank = 0; rank < config_.world_size; ++rank) ask(rank);
  }

  /// Asks a rank where it is and, if a fault concerns it, for its records.
  void ask(int rank) {
    wire::Notice notice;
    wire::DumpRequest& dump_request = *notice.mutable_dump_request();
    dump_request.set_number(dump_requests_);
    if (fault_ && fault_->kind == Fault::Kind::kMismatch) {
      const wire::Mismatch& mismatch = fault_->mismatch;
      if (rank == mismatch.message().sender()) {
        *dump_request.mutable_message() = mismatch.message();
      } else if (mismatch.has_adopted_from() && rank == mismatch.adopted_from().sender()) {
        *dump_request.mutable_message() = mismatch.adopted_from();
      }
      dump_request.set_wants_ops(dump_request.has_message() || rank == fault_->rank);
    } else if (fault_ && fault_->kind == Fault::Kind::kLeftEarly && rank == fault_->other) {
      dump_request.mutable_message()->set_receiver(fault_->rank);
      dump_request.mutable_message()->set_sequence(
          table_[fault_->rank].traffic_with(rank).received());
    }
    table_[rank].dump.Clear();
    server_.send(table_[rank].call, notice);
  }

  /// Whether a rank can be expected to answer.
  bool is_reachable(int rank) const {
    const RankState& rank_state = table_[rank];
    const bool silent = fault_ && fault_->kind == Fault::Kind::kSilent && fault_->rank == rank;
    const bool cut_off = fault_ && fault_->kind == Fault::Kind::kNodeLost &&
                         std::ranges::binary_search(fault_->ranks, rank);
    return rank_state.call != 0 && !rank_state.end && !rank_state.stopped && !silent && !cut_off;
  }

  bool has_all_dumps(Clock::time_point now) const {
    if (now > *dumps_requested_at_ + kDumpRequestLimit) return true;
    // Only their answers tell for sure which ranks are still writing a checkpoint.
    if (fault_ && fault_->kind == Fault::Kind::kAborted && !folder_being_saved(table_)) return true;
    // Ranks that are about to raise the same exception can then be named with the first.
    if (fault_ && fault_->kind == Fault::Kind::kRaised && now < *dumps_requested_at_ + 100ms &&
        !std::ranges::all_of(table_, &RankState::has_left)) {
      return false;
    }
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (is_reachable(rank) && table_[rank].dump.dump_request() != dump_requests_) return false;
    }
    return true;
  }

  /// The ranks are killed soon after the result is out, so it waits for those that are saving.
  bool awaits_save(Clock::time_point now) {
    if (!fault_ || ending_) return false;
    const double waited = seconds_between(*dumps_requested_at_, now);
    bool is_written = false;
    for (int rank = 0; rank < config_.world_size; ++rank) {
      const RankState& rank_state = table_[rank];
      is_written |=
          rank_state.heartbeat.save().is_writing() && is_reachable(rank) &&
          seconds_between(rank_state.heard_at, now) < rank_state.hello.heartbeat_seconds() &&
          waited < rank_state.hello.timeout_seconds();
    }
    constexpr double kSilentSeconds = 5;
    if (is_written && waited > kSilentSeconds && !std::exchange(has_warned_of_save_, true)) {
      warn(text("the job is ending, and waits for its background save to {}",
                folder_being_saved(table_).value_or("")));
    }
    return is_written;
  }

  void review(Clock::time_point now) {
    node_rendezvous_.review(table_, now);
    if (!fault_) {
      std::optional<Fault> fault = find_fault(table_, config_.launched, now);
      if (auto lost = node_rendezvous_.find_lost(table_, fault, now)) fault = std::move(lost);
      if (fault) accuse(std::move(*fault));
    }
    // `os._exit(0)` is no fault by itself, but it cuts a save short.
    if (!fault_ && have_all_ended() && folder_of_incomplete_save(table_)) {
      const auto writer = std::ranges::find_if(table_, [](const RankState& rank_state) {
        return rank_state.heartbeat.save().is_writing();
      });
      const auto rank = writer == table_.end() ? 0 : writer - table_.begin();
      accuse({Fault::Kind::kEnded, static_cast<int>(rank)});
    }
    if (!fault_) {
      release_finished(now);
      notice_slow_rank(now);
    }
    if (dumps_requested_at_ && has_all_dumps(now) && !awaits_save(now)) finish_dumps(now);
    if (!dumps_requested_at_ && node_rendezvous_.has_started() && (ending_ || have_all_ended())) {
      wire::Notice released;
      released.set_released(true);
      node_rendezvous_.end_session(ending_.value_or(released), now);
    }
    if (!dumps_requested_at_ && is_over(now)) {
      const std::lock_guard lock(mutex_);
      over_ = true;
      changed_.notify_all();
    }
  }

  /// A rank stays until its messages have arrived: it may be asked about them, and the kernel gives
  /// up on the TCP data of a process that has gone.
  bool is_delivered(int rank) const {
    return std::ranges::all_of(table_[rank].heartbeat.traffic(), [&](const wire::Traffic& traffic) {
      const RankState& peer = table_[traffic.peer()];
      return peer.traffic_with(rank).received() >= traffic.sent() ||
             (peer.end && !peer.has_final_counts());
    });
  }

  void release_finished(Clock::time_point now) {
    // Only a launcher can fail the job after a rank has exited, and needs the exit status to do so.
    if (!config_.launched) {
      const bool lingered = table_[0].exit_notice && now > table_[0].left_at + kLinger;
      for (const RankState& rank_state : table_) {
        if (!rank_state.exit_notice && (rank_state.joined || !lingered)) return;
      }
    }
    for (int rank = 0; rank < config_.world_size; ++rank) {
      RankState& rank_state = table_[rank];
      if (!rank_state.exit_notice || rank_state.released || !is_delivered(rank)) continue;
      rank_state.released = true;
      ended_at_ = now;
      wire::Notice notice;
      notice.set_released(true);
      server_.send(rank_state.call, notice);
    }
  }

  void notice_slow_rank(Clock::time_point now) {
    for (int rank = 0; rank < config_.world_size && !dumps_requested_at_; ++rank) {
      const RankState& rank_state = table_[rank];
      const double period = rank_state.hello.warning_seconds();
      if (!rank_state.is_waiting() || rank_state.heartbeat.wait().seconds() < period) continue;
      if (warned_at_ && seconds_between(*warned_at_, now) < period) continue;
      warned_at_ = now;
      kept_waiting_ = rank;
      request_dumps();
    }
  }

  void finish_dumps(Clock::time_point now) {
    dumps_requested_at_.reset();
    for (CallId call : std::exchange(asking_for_status_, {})) {
      wire::Notice notice;
      notice.set_status(status_table(table_));
      server_.send(call, notice);
    }
    const std::optional<int> waiter = std::exchange(kept_waiting_, std::nullopt);
    if (fault_) {
      if (!ending_) announce(result_of(*fault_, table_), now);
    } else if (waiter && table_[*waiter].is_waiting() && callbacks_.on_warning) {
      callbacks_.on_warning(slow_rank_warning(*waiter, table_));
    }
  }

  void announce(JobResult job_result, Clock::time_point now) {
    log_event("the job has failed");
    report_lost_save(table_, job_result);
    const bool raised = fault_->kind == Fault::Kind::kRaised;
    ending_ = notice_of(job_result, config_.launched ? -1 : raised ? fault_->rank : 0);
    ended_at_ = now;
    {
      const std::lock_guard lock(mutex_);
      job_result_ = job_result;
    }
    if (callbacks_.on_job_result) callbacks_.on_job_result(job_result);
    for (const RankState& rank_state : table_) server_.send(rank_state.call, *ending_);
  }

  bool have_all_ended() const {
    return std::ranges::all_of(
        table_, [](const RankState& rank_state) { return rank_state.end.has_value(); });
  }

  bool is_over(Clock::time_point now) const {
    if (node_rendezvous_.has_started()) return node_rendezvous_.is_over(now);
    if (config_.launched) return have_all_ended();
    if (!ending_ && !table_[0].released) return false;
    // A rank hangs up once it has the final notice, which closing the server could take from it.
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (is_reachable(rank) || (ending_ && !table_[rank].joined)) {
        return now > ended_at_ + kLinger;
      }
    }
    return true;
  }

  const JobConfig config_;
  const Callbacks callbacks_;
  RankTable table_;
  std::unordered_map<CallId, int> rank_of_;
  std::set<int> absent_;  // The ranks that have yet to join.
  const Secret salt_ = random_secret();

  std::optional<Fault> fault_;
  std::optional<wire::Notice> ending_;
  Clock::time_point ended_at_;

  uint64_t dump_requests_ = 0;
  std::optional<Clock::time_point> dumps_requested_at_, warned_at_;
  std::vector<CallId> asking_for_status_;
  std::optional<int> kept_waiting_;
  bool stopping_ = false, has_warned_of_save_ = false;

  // Shared with other threads.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> tasks_;
  std::optional<JobResult> job_result_;
  bool over_ = false;

  // The server's listener has a thread that uses this and the tasks, so it comes after them.
  std::set<std::string> refused_;
  RpcServer server_;
  NodeRendezvous node_rendezvous_;
  std::thread thread_;
};

Coordinator::Coordinator(const JobConfig& config, Callbacks callbacks)
    : state_(std::make_unique<State>(config, std::move(callbacks))) {}

Coordinator::~Coordinator() = default;

int Coordinator::port() const { return state_->port(); }

void Coordinator::process_started(int rank, int pid) {
  state_->post([=, &state = *state_] { state.process_started(rank, pid); });
}

void Coordinator::process_stopped(int rank, bool stopped) {
  state_->post([=, &state = *state_] { state.process_stopped(rank, stopped); });
}

void Coordinator::process_ended(int rank, ProcessEnd end) {
  state_->post([=, &state = *state_] { state.process_ended(rank, end); });
}

bool Coordinator::await_end() { return state_->await_end(); }

std::optional<JobResult> Coordinator::job_result() const { return state_->job_result(); }

}  // namespace plait
