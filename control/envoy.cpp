#include "control/envoy.h"

#include <unistd.h>

#include <condition_variable>
#include <future>
#include <thread>
#include <unordered_map>

#include "control/network.h"
#include "control/prose.h"
#include "control/report.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {

class Envoy::State {
 public:
  State(const JobConfig& config, const Logbook& logbook, Embedder embedder,
        std::atomic<bool>& dismissed)
      : config_(config),
        logbook_(logbook),
        embedder_(std::move(embedder)),
        dismissed_(dismissed),
        destination_(Destination::of(config, config.launched ? Destination::Patience::kNone
                                                             : Destination::Patience::kForServer)),
        client_(std::make_unique<RpcClient>(
            destination_, [this](const wire::Notice* notice) { hear(notice); },
            [this](const Connection& connection) { introduce(connection); })) {
    thread_ = std::thread([this] { serve(); });
  }

  void send(wire::Request request) {
    const std::lock_guard lock(mutex_);
    outbox_.push_back(std::move(request));
    if (client_) client_->wake();
  }

  std::optional<std::string> address_of(int peer) {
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

  std::optional<Secret> data_key(Clock::duration limit) { return awaited(data_key_, limit); }
  std::optional<Surroundings> surroundings(Clock::duration limit) {
    return awaited(surroundings_, limit);
  }

  void report(const Mismatch& mismatch) {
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

  void part(const Parting& parting) {
    wire::Request request;
    wire::Parting& words = *request.mutable_parting();
    words.set_kind(static_cast<wire::Parting::Kind>(parting.kind));
    words.set_message(parting.message);
    words.set_traceback(parting.traceback);
    words.set_status(parting.status);
    logbook_.write(*words.mutable_pulse());
    {
      const std::lock_guard lock(mutex_);
      parting_ = parting;
      parted_at_ = Clock::now();
    }
    send(std::move(request));
  }

  void pulse_now() {
    const std::lock_guard lock(mutex_);
    is_pulse_due_ = true;
    if (client_) client_->wake();
  }

  void await_dismissal() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kBlockingSlice, [&] { return dismissed_.load(); });
  }

  std::optional<Verdict> verdict() const {
    const std::lock_guard lock(mutex_);
    return verdict_;
  }

  void stop() {
    if (!thread_.joinable()) return;
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      if (client_) client_->wake();
    }
    thread_.join();
    if (location_.valid()) location_.wait();
    // Each rank that was started by hand may have a terminal of its own, and so needs a line.
    if (verdict_ && verdict_->kind != Verdict::Kind::kAbort && teller_ >= 0 &&
        teller_ != config_.rank &&
        (verdict_->exception.empty() || parting_.message != verdict_->exception)) {
      print(text("{} (rank {} has the report)",
                 verdict_->report.substr(0, verdict_->report.find('\n')), teller_));
    }
  }

 private:
  template <class News>
  std::optional<News> awaited(const std::optional<News>& news, Clock::duration limit) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [&] { return news || dismissed_; });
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
    hello.set_job_name(config_.job_name);
    if (config_.node_count != 1) hello.set_machine(machine_identity() + " " + config_.node_name);
    hello.set_own_address(connection.near_address);
    hello.set_master_address(connection.far_address);
    client_->send(std::move(request));
  }

  void serve() {
    const auto period = pulse_period(config_.heartbeat_seconds, config_.world_size);
    Clock::time_point last_turn = Clock::now(), next_pulse = last_turn + period;
    while (!dismissed_ && forward_outbox()) {
      client_->poll(std::chrono::ceil<std::chrono::milliseconds>(
          std::max(next_pulse - Clock::now(), Clock::duration::zero())));
      const Clock::time_point now = Clock::now();
      if (heard_at_ && now - std::max(last_turn, next_pulse) > kSuspension) heard_at_ = now;
      last_turn = now;
      if (!is_pulse_due_.exchange(false) && now < next_pulse) continue;
      next_pulse = now + period;
      wire::Request request;
      logbook_.write(*request.mutable_pulse());
      watch_coordinator(request.pulse(), now);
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
  void watch_coordinator(const wire::Pulse& pulse, Clock::time_point now) {
    if (heard_at_) {
      if (!config_.launched && seconds_between(*heard_at_, now) > config_.heartbeat_seconds) {
        lose_rank_0(silence_for(config_.heartbeat_seconds));
      }
      return;
    }
    const double waited = pulse.wait().seconds();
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
    const Parting parting = parting_;
    lock.unlock();
    part_alone(parting);
  }

  void part_alone(const Parting& parting) {
    if (parting.kind == Parting::Kind::kFinished) return dismiss(std::nullopt);
    if (parting.kind == Parting::Kind::kAborted) {
      return tell({Verdict::Kind::kAbort, parting.message, parting.status});
    }
    tell({Verdict::Kind::kPeerFailure,
          text("plait: rank {} raised {}\nTraceback (most recent call last):\n{}", config_.rank,
               parting.message, parting.traceback),
          std::max(parting.status, 1)});
  }

  void hear(const wire::Notice* notice) {
    if (dismissed_) return;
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
      learn(surroundings_, {{machines.of_ranks().begin(), machines.of_ranks().end()},
                            is_inner ? machines.outer_address() : own_address_});
    } else if (notice->has_inquiry()) {
      answer(notice->inquiry());
    } else if (notice->has_released()) {
      dismiss(std::nullopt);
    } else if (notice->has_verdict()) {
      const Verdict verdict = verdict_in(notice->verdict());
      teller_ = notice->verdict().teller();
      teller_ == config_.rank ? tell(verdict) : dismiss(verdict);
    }
  }

  void explain_hang_up() {
    const std::string& failure = client_->failure();
    if (!failure.empty() &&
        (client_->was_refused() || !config_.launched || config_.node_count > 1)) {
      tell({Verdict::Kind::kPeerFailure,
            text("plait: rank {} cannot join: {}", config_.rank, failure)});
    } else if (!config_.launched) {
      lose_rank_0("its process ended without leaving the job");
    } else if (config_.node_count == 1) {
      give_up("the launcher has gone");
    } else {
      // This rank's own launcher says so, once for all its ranks.
      dismiss(Verdict{Verdict::Kind::kPeerFailure, "plait: node 0 was lost"});
    }
  }

  void lose_rank_0(const std::string& how) {
    const std::string where =
        config_.node_count == 1 ? "" : "; it ran on " + config_.master_address;
    give_up(text("rank 0 was lost: {}{}", how, where));
  }

  void answer(const wire::Inquiry& inquiry) {
    wire::Request request;
    wire::Evidence& evidence = *request.mutable_evidence();
    evidence.set_inquiry(inquiry.number());
    const Whereabouts whereabouts = locate();
    evidence.set_line(whereabouts.line);
    evidence.set_traceback(whereabouts.traceback);
    logbook_.write(inquiry, evidence);
    client_->send(std::move(request));
  }

  /// On another thread, as the heartbeat must not stop while the embedder blocks.
  Whereabouts locate() {
    const auto is_ready = [&](std::chrono::milliseconds limit) {
      return location_.wait_for(limit) == std::future_status::ready;
    };
    if (!embedder_.locate || (location_.valid() && !is_ready({}))) return {};
    location_ = std::async(std::launch::async, embedder_.locate);
    const auto limit = std::min(kLocateLimit, 2 * pulse_period(config_.heartbeat_seconds, 1));
    return is_ready(limit) ? location_.get() : Whereabouts{};
  }

  void give_up(const std::string& cause) {
    if (dismissed_) return;
    wire::Pulse pulse;
    logbook_.write(pulse);
    tell({Verdict::Kind::kPeerFailure, lone_report(cause, config_.rank, pulse)});
  }

  /// At once, for the rank itself may be busy for a long time yet.
  void tell(const Verdict& verdict) {
    print(verdict.report, verdict.status != 0);
    dismiss(verdict);
  }

  void print(const std::string& message, bool is_error = true) const {
    if (embedder_.print) embedder_.print(message, is_error);
  }

  void dismiss(std::optional<Verdict> verdict) {
    const std::lock_guard lock(mutex_);
    verdict_ = std::move(verdict);
    dismissed_ = true;
    changed_.notify_all();
  }

  const JobConfig config_;
  const Logbook& logbook_;
  const Embedder embedder_;
  std::atomic<bool>& dismissed_;
  const Destination destination_;
  std::atomic<bool> is_pulse_due_ = false;

  // The envoy's thread alone uses these until it has ended.
  std::optional<Clock::time_point> heard_at_;
  std::future<Whereabouts> location_;
  std::string token_, own_address_;
  int warnings_ = 0;
  int teller_ = -1;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<RpcClient> client_;
  std::vector<wire::Request> outbox_;
  std::unordered_map<int, std::optional<std::string>> addresses_;
  std::optional<Secret> data_key_;
  std::optional<Surroundings> surroundings_;
  Parting parting_;
  std::optional<Clock::time_point> parted_at_;
  std::optional<Verdict> verdict_;
  bool stopping_ = false;
  std::thread thread_;
};

Envoy::Envoy(const JobConfig& config, const Logbook& logbook, Embedder embedder)
    : state_(std::make_unique<State>(config, logbook, std::move(embedder), dismissed_)) {}

Envoy::~Envoy() { stop(); }

void Envoy::publish(const std::string& address) {
  wire::Request request;
  request.set_publish_address(address);
  state_->send(std::move(request));
}

std::optional<std::string> Envoy::address_of(int peer) { return state_->address_of(peer); }
std::optional<Secret> Envoy::data_key(Clock::duration limit) { return state_->data_key(limit); }
std::optional<Surroundings> Envoy::surroundings(Clock::duration limit) {
  return state_->surroundings(limit);
}
void Envoy::report(const Mismatch& mismatch) { state_->report(mismatch); }
void Envoy::part(const Parting& parting) { state_->part(parting); }
void Envoy::pulse_now() { state_->pulse_now(); }
void Envoy::await_dismissal() { state_->await_dismissal(); }
std::optional<Verdict> Envoy::verdict() const { return state_->verdict(); }
void Envoy::stop() { state_->stop(); }

}  // namespace plait
