#include "control/coordinator.h"

#include <condition_variable>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>

#include "control/background_saves.h"
#include "control/diagnosis.h"
#include "control/log.h"
#include "control/muster.h"
#include "control/report.h"
#include "control/secret.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {

using namespace std::chrono_literals;

class Coordinator::State {
 public:
  State(const JobConfig& config, Callbacks callbacks)
      : config_(config),
        callbacks_(std::move(callbacks)),
        roster_(config.world_size),
        server_(
            config, [this](CallId call, wire::Request* request) { handle(call, request); },
            [this](const std::string& address) { notice_wrong_token(address); }),
        muster_(config_, server_, [this](const std::string& refusal) { warn(refusal); }) {
    for (int rank = 0; rank < config.world_size; ++rank) absent_.insert(absent_.end(), rank);
    for (Seat& seat : roster_) {
      seat.hello.set_host(host_name());
      seat.hello.set_heartbeat_seconds(config.heartbeat_seconds);
    }
    log_event(text("the coordinator of {} ranks listens on port {}", config.world_size, port()));
    thread_ = std::thread([this] { serve(); });
  }

  ~State() {
    post([this] { stopping_ = true; });
    thread_.join();
  }

  int port() const { return server_.port(); }

  /// Runs `task` on the coordinator's thread, which alone touches the roster.
  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    server_.wake();
  }

  void process_started(int rank, int pid) {
    if (!roster_[rank].joined) roster_[rank].hello.set_pid(pid);
  }

  void process_stopped(int rank, bool stopped) {
    Seat& seat = roster_[rank];
    seat.stopped = stopped;
    if (!seat.joined || seat.released || !stopped) seat.heard_at = Clock::now();
  }

  void process_ended(int rank, ProcessEnd end) {
    Seat& seat = roster_[rank];
    if (!seat.has_left()) seat.left_at = Clock::now();
    seat.end = end;
    if (end.code() != 0) accuse({Fault::Kind::kEnded, rank});
  }

  bool await_end() {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kBlockingSlice, [&] { return over_; });
  }

  std::optional<Verdict> verdict() const {
    const std::lock_guard lock(mutex_);
    return verdict_;
  }

 private:
  void serve() {
    const auto period = std::min(pulse_period(config_.heartbeat_seconds, 1), kBlockingSlice);
    Clock::time_point last_turn = Clock::now(), next_review = last_turn;
    for (bool is_reviewed = true; !stopping_;) {
      server_.poll(is_reviewed ? period : 1ms);
      for (const auto& task : take_tasks()) task();
      const Clock::time_point now = Clock::now();
      if (now - last_turn > kSuspension) {
        for (Seat& seat : roster_) seat.heard_at = now;
        muster_.excuse_silence(now);
      }
      last_turn = now;
      // A review reads every seat, so one for each message would cost the square of their number.
      is_reviewed = now >= next_review;
      if (!is_reviewed) continue;
      review(now);
      next_review = now + std::min<Clock::duration>(config_.world_size * 5us, period);
    }
  }

  void warn(const std::string& words) const {
    if (callbacks_.on_warning) callbacks_.on_warning("plait: warning: " + words);
  }

  /// On the gate's thread. It may be the machine that everyone waits for, or else a stranger.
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
      roster_[rank].call = 0;
      roster_[rank].disconnected_at = Clock::now();
      log_event(text("rank {} has disconnected", rank));
    } else if (muster_.hear(call, request)) {
      if (request != nullptr && request->has_process()) take_news(call, request->process());
    } else if (request != nullptr && request->has_hello()) {
      admit(call, request->hello());
    } else if (request != nullptr && request->has_node()) {
      muster_.apply(call, request->node());
    } else if (request != nullptr && request->has_ask_status()) {
      asking_for_status_.push_back(call);
      if (!inquiring_since_) inquire();
    }
  }

  void take_news(CallId call, const wire::Process& process) {
    const int rank = process.rank();
    if (!muster_.speaks_for(call, rank)) return;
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
    const Seat& seat = roster_[hello.rank()];
    if (!seat.joined) return "";
    return text("process {} on {} has already joined as that rank", seat.hello.pid(),
                seat.hello.host());
  }

  void admit(CallId call, const wire::Hello& hello) {
    const int rank = hello.rank();
    wire::Notice notice;
    if (const std::string refusal = objection_to(hello); !refusal.empty()) {
      if (config_.node_count != 1) {
        warn(text("rank {} on {} cannot join the job: {}", rank, hello.host(), refusal));
      }
      wire::Verdict& verdict = *notice.mutable_verdict();
      verdict.set_kind(wire::Verdict::PEER_FAILURE);
      verdict.set_report(
          text("plait: rank {} cannot join the job at port {}: {}", rank, port(), refusal));
      verdict.set_status(1);
      verdict.set_teller(rank);
      return server_.send(call, notice);
    }
    Seat& seat = roster_[rank];
    seat.joined = true;
    seat.hello = hello;
    *seat.hello.mutable_host() += muster_.suffix_for(rank);
    seat.call = call;
    seat.heard_at = Clock::now();
    rank_of_[call] = rank;
    absent_.erase(rank);
    log_event(text("rank {} has joined: process {} on {}", rank, hello.pid(), hello.host()));
    notice.set_welcome(std::string(bytes_of(salt_)));
    server_.send(call, ending_.value_or(notice));
    if (!config_.node_sizes.empty()) {
      notice.mutable_machines()->set_outer_address(muster_.outer_address());
      server_.send(call, notice);
    } else if (config_.node_count != 1 && absent_.empty()) {
      tell_machines();
    }
    if (inquiring_since_) ask(rank);
  }

  void tell_machines() {
    wire::Notice notice;
    wire::Machines& machines = *notice.mutable_machines();
    std::unordered_map<std::string, int> numbers;
    for (const Seat& seat : roster_) {
      const wire::Hello& hello = seat.hello;
      machines.add_of_ranks(numbers.try_emplace(hello.machine(), numbers.size()).first->second);
      if (!is_loopback(hello.own_address())) machines.set_outer_address(hello.master_address());
    }
    for (const Seat& seat : roster_) server_.send(seat.call, notice);
  }

  void hear(int rank, wire::Request& request) {
    Seat& seat = roster_[rank];
    if (request.has_pulse()) {
      take_pulse(seat, request.pulse());
      wire::Notice answer;
      answer.set_alive(true);
      server_.send(seat.call, answer);
    } else if (request.has_publish_address()) {
      seat.address = request.publish_address();
      for (int asker : std::exchange(seat.wanted_by, {})) send_address(rank, asker);
    } else if (request.has_ask_address_of() && is_rank(request.ask_address_of())) {
      send_address(request.ask_address_of(), rank);
    } else if (request.has_mismatch() && is_rank(request.mismatch().message().sender()) &&
               is_rank(request.mismatch().adopted_from().sender())) {
      accuse({.kind = Fault::Kind::kMismatch, .rank = rank, .mismatch = request.mismatch()});
    } else if (request.has_evidence()) {
      take_pulse(seat, request.evidence().pulse());
      seat.evidence = std::move(*request.mutable_evidence());
    } else if (request.has_parting()) {
      take_pulse(seat, request.parting().pulse());
      seat.left_at = Clock::now();
      seat.parting = request.parting();
      if (seat.parting->kind() == wire::Parting::RAISED) accuse({Fault::Kind::kRaised, rank});
      if (seat.parting->kind() == wire::Parting::ABORTED) accuse({Fault::Kind::kAborted, rank});
    }
  }

  bool is_rank(int rank) const { return rank >= 0 && rank < config_.world_size; }

  void take_pulse(Seat& seat, const wire::Pulse& pulse) const {
    const auto names_a_rank = [&](const auto& item) { return is_rank(item.peer()); };
    const wire::Wait &wait = pulse.wait(), &before = seat.pulse.wait();
    if (!std::ranges::all_of(pulse.traffic(), names_a_rank) ||
        !std::ranges::all_of(wait.awaited(), names_a_rank) ||
        (pulse.has_wait() && wait.awaited().empty())) {
      return;
    }
    const Clock::time_point now = Clock::now();
    if (wait.episode() != before.episode()) {
      seat.stuck_since = now;
    } else if (wait.polls() > before.polls()) {
      seat.polled_after = seat.heard_at;
    }
    seat.heard_at = now;
    seat.pulse = pulse;
    if (wait.call().kind() == kRendezvous) name_absent_ranks(seat.pulse);
  }

  /// The rank cannot know whom it waits for.
  void name_absent_ranks(wire::Pulse& pulse) const {
    constexpr int kMostNamed = 32;
    if (absent_.empty()) return pulse.clear_wait();
    wire::Wait& wait = *pulse.mutable_wait();
    wait.clear_awaited();
    for (const int rank : absent_) {
      if (wait.awaited_size() == kMostNamed) break;
      wait.add_awaited()->set_peer(rank);
    }
  }

  void send_address(int rank, int asker) {
    if (!roster_[rank].address) return roster_[rank].wanted_by.push_back(asker);
    wire::Notice notice;
    notice.mutable_address()->set_rank(rank);
    notice.mutable_address()->set_address(*roster_[rank].address);
    server_.send(roster_[asker].call, notice);
  }

  /// Only the first fault counts; what follows from it is no news.
  void accuse(Fault fault) {
    if (fault_) return;
    fault_ = std::move(fault);
    inquire();
  }

  void inquire() {
    inquiring_since_ = Clock::now();
    ++inquiries_;
    for (int rank = 0; rank < config_.world_size; ++rank) ask(rank);
  }

  /// Asks a rank where it is and, if a fault concerns it, for its records.
  void ask(int rank) {
    wire::Notice notice;
    wire::Inquiry& inquiry = *notice.mutable_inquiry();
    inquiry.set_number(inquiries_);
    if (fault_ && fault_->kind == Fault::Kind::kMismatch) {
      const wire::Mismatch& mismatch = fault_->mismatch;
      if (rank == mismatch.message().sender()) {
        *inquiry.mutable_message() = mismatch.message();
      } else if (mismatch.has_adopted_from() && rank == mismatch.adopted_from().sender()) {
        *inquiry.mutable_message() = mismatch.adopted_from();
      }
      inquiry.set_wants_ops(inquiry.has_message() || rank == fault_->rank);
    } else if (fault_ && fault_->kind == Fault::Kind::kLeftEarly && rank == fault_->other) {
      inquiry.mutable_message()->set_receiver(fault_->rank);
      inquiry.mutable_message()->set_sequence(roster_[fault_->rank].traffic_with(rank).received());
    }
    roster_[rank].evidence.Clear();
    server_.send(roster_[rank].call, notice);
  }

  /// Whether a rank can be expected to answer.
  bool is_reachable(int rank) const {
    const Seat& seat = roster_[rank];
    const bool silent = fault_ && fault_->kind == Fault::Kind::kSilent && fault_->rank == rank;
    const bool cut_off = fault_ && fault_->kind == Fault::Kind::kNodeLost &&
                         std::ranges::binary_search(fault_->ranks, rank);
    return seat.call != 0 && !seat.end && !seat.stopped && !silent && !cut_off;
  }

  bool is_inquiry_complete(Clock::time_point now) const {
    if (now > *inquiring_since_ + kInquiryLimit) return true;
    // Only their answers tell for sure which ranks are still writing a checkpoint.
    if (fault_ && fault_->kind == Fault::Kind::kAborted && !folder_being_saved(roster_))
      return true;
    // Ranks that are about to raise the same exception can then be named with the first.
    if (fault_ && fault_->kind == Fault::Kind::kRaised && now < *inquiring_since_ + 100ms &&
        !std::ranges::all_of(roster_, &Seat::has_left)) {
      return false;
    }
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (is_reachable(rank) && roster_[rank].evidence.inquiry() != inquiries_) return false;
    }
    return true;
  }

  /// The ranks are killed soon after the verdict, so it waits for those that write a checkpoint.
  bool awaits_save(Clock::time_point now) {
    if (!fault_ || ending_) return false;
    const double waited = seconds_between(*inquiring_since_, now);
    bool is_written = false;
    for (int rank = 0; rank < config_.world_size; ++rank) {
      const Seat& seat = roster_[rank];
      is_written |= seat.pulse.save().is_writing() && is_reachable(rank) &&
                    seconds_between(seat.heard_at, now) < seat.hello.heartbeat_seconds() &&
                    waited < seat.hello.timeout_seconds();
    }
    constexpr double kSilentSeconds = 5;
    if (is_written && waited > kSilentSeconds && !std::exchange(has_warned_of_save_, true)) {
      warn(text("the job is ending, and waits for its background save to {}",
                folder_being_saved(roster_).value_or("")));
    }
    return is_written;
  }

  void review(Clock::time_point now) {
    muster_.review(roster_, now);
    if (!fault_) {
      std::optional<Fault> fault = find_fault(roster_, config_.launched, now);
      if (auto lost = muster_.find_lost(roster_, fault, now)) fault = std::move(lost);
      if (fault) accuse(std::move(*fault));
    }
    // `os._exit(0)` is no fault by itself, but it cuts a save short.
    if (!fault_ && have_all_ended() && folder_of_incomplete_save(roster_)) {
      const auto writer = std::ranges::find_if(
          roster_, [](const Seat& seat) { return seat.pulse.save().is_writing(); });
      const auto rank = writer == roster_.end() ? 0 : writer - roster_.begin();
      accuse({Fault::Kind::kEnded, static_cast<int>(rank)});
    }
    if (!fault_) {
      release_finished(now);
      notice_slow_rank(now);
    }
    if (inquiring_since_ && is_inquiry_complete(now) && !awaits_save(now)) close_inquiry(now);
    if (!inquiring_since_ && muster_.has_started() && (ending_ || have_all_ended())) {
      wire::Notice released;
      released.set_released(true);
      muster_.dismiss(ending_.value_or(released), now);
    }
    if (!inquiring_since_ && is_over(now)) {
      const std::lock_guard lock(mutex_);
      over_ = true;
      changed_.notify_all();
    }
  }

  /// A rank stays until its messages have arrived: it may be asked about them, and the kernel gives
  /// up on the TCP data of a process that has gone.
  bool is_delivered(int rank) const {
    return std::ranges::all_of(roster_[rank].pulse.traffic(), [&](const wire::Traffic& traffic) {
      const Seat& peer = roster_[traffic.peer()];
      return peer.traffic_with(rank).received() >= traffic.sent() ||
             (peer.end && !peer.has_final_counts());
    });
  }

  void release_finished(Clock::time_point now) {
    // Only a launcher can fail the job after a rank has exited, and needs the exit status to do so.
    if (!config_.launched) {
      const bool lingered = roster_[0].parting && now > roster_[0].left_at + kLinger;
      for (const Seat& seat : roster_) {
        if (!seat.parting && (seat.joined || !lingered)) return;
      }
    }
    for (int rank = 0; rank < config_.world_size; ++rank) {
      Seat& seat = roster_[rank];
      if (!seat.parting || seat.released || !is_delivered(rank)) continue;
      seat.released = true;
      ended_at_ = now;
      wire::Notice notice;
      notice.set_released(true);
      server_.send(seat.call, notice);
    }
  }

  void notice_slow_rank(Clock::time_point now) {
    for (int rank = 0; rank < config_.world_size && !inquiring_since_; ++rank) {
      const Seat& seat = roster_[rank];
      const double period = seat.hello.warning_seconds();
      if (!seat.is_waiting() || seat.pulse.wait().seconds() < period) continue;
      if (warned_at_ && seconds_between(*warned_at_, now) < period) continue;
      warned_at_ = now;
      kept_waiting_ = rank;
      inquire();
    }
  }

  void close_inquiry(Clock::time_point now) {
    inquiring_since_.reset();
    for (CallId call : std::exchange(asking_for_status_, {})) {
      wire::Notice notice;
      notice.set_status(status_table(roster_));
      server_.send(call, notice);
    }
    const std::optional<int> waiter = std::exchange(kept_waiting_, std::nullopt);
    if (fault_) {
      if (!ending_) announce(judge(*fault_, roster_), now);
    } else if (waiter && roster_[*waiter].is_waiting() && callbacks_.on_warning) {
      callbacks_.on_warning(slow_rank_warning(*waiter, roster_));
    }
  }

  void announce(Verdict verdict, Clock::time_point now) {
    log_event("the job has failed");
    report_lost_save(roster_, verdict);
    const bool raised = fault_->kind == Fault::Kind::kRaised;
    wire::Verdict& message = *ending_.emplace().mutable_verdict();
    message.set_kind(static_cast<wire::Verdict::Kind>(verdict.kind));
    message.set_report(verdict.report);
    message.set_status(verdict.status);
    message.set_teller(config_.launched ? -1 : raised ? fault_->rank : 0);
    message.set_exception(verdict.exception);
    ended_at_ = now;
    {
      const std::lock_guard lock(mutex_);
      verdict_ = verdict;
    }
    if (callbacks_.on_verdict) callbacks_.on_verdict(verdict);
    for (const Seat& seat : roster_) server_.send(seat.call, *ending_);
  }

  bool have_all_ended() const {
    return std::ranges::all_of(roster_, [](const Seat& seat) { return seat.end.has_value(); });
  }

  bool is_over(Clock::time_point now) const {
    if (muster_.has_started()) return muster_.is_over(now);
    if (config_.launched) return have_all_ended();
    if (!ending_ && !roster_[0].released) return false;
    // A rank hangs up once it has the last word, which closing the server could take from it.
    for (int rank = 0; rank < config_.world_size; ++rank) {
      if (is_reachable(rank) || (ending_ && !roster_[rank].joined)) {
        return now > ended_at_ + kLinger;
      }
    }
    return true;
  }

  const JobConfig config_;
  const Callbacks callbacks_;
  Roster roster_;
  std::unordered_map<CallId, int> rank_of_;
  std::set<int> absent_;  // The ranks that have yet to join.
  const Secret salt_ = random_secret();

  std::optional<Fault> fault_;
  std::optional<wire::Notice> ending_;
  Clock::time_point ended_at_;

  uint64_t inquiries_ = 0;
  std::optional<Clock::time_point> inquiring_since_, warned_at_;
  std::vector<CallId> asking_for_status_;
  std::optional<int> kept_waiting_;
  bool stopping_ = false, has_warned_of_save_ = false;

  // Shared with other threads.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> tasks_;
  std::optional<Verdict> verdict_;
  bool over_ = false;

  // The server's gate has a thread that uses this and the tasks, so it comes after them.
  std::set<std::string> refused_;
  RpcServer server_;
  Muster muster_;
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

std::optional<Verdict> Coordinator::verdict() const { return state_->verdict(); }

}  // namespace plait
