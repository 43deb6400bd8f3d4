#include "control/coordinator/node_rendezvous.h"

#include <algorithm>
#include <numeric>

#include "control/log.h"
#include "control/text.h"
#include "control/timing.h"
#include "core/error.h"

namespace plait {
namespace {

/// "node 1 (b.example, 10.0.0.2)"
std::string title_of(const wire::Node& hello) {
  return text("node {} ({}, {})", hello.node_rank(), hello.host(), hello.own_address());
}

std::string shape_of(const std::vector<int>& sizes) {
  Lines terms;
  for (const int size : sizes) terms.push_back(std::to_string(size));
  const bool is_even = !sizes.empty() && std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
  return text("{} ({})", std::accumulate(sizes.begin(), sizes.end(), int64_t{0}),
              is_even ? text("{} nodes of {}", sizes.size(), sizes[0]) : join(terms, " + "));
}

}  // namespace

NodeRendezvous::NodeRendezvous(const JobConfig& config, RpcServer& server, Warn warn)
    : config_(config),
      server_(server),
      warn_(std::move(warn)),
      first_ranks_{0},
      nodes_(config.node_sizes.size()) {
  for (const int size : config.node_sizes) first_ranks_.push_back(first_ranks_.back() + size);
}

void NodeRendezvous::apply(CallId call, const wire::Node& hello) {
  const std::vector<int> sizes(hello.node_sizes().begin(), hello.node_sizes().end());
  if (hello.version() != version()) {
    refuse(call, hello, text("it has plait {}, but node 0 has {}", hello.version(), version()));
  } else if (sizes != config_.node_sizes || hello.node_rank() >= nodes_.size()) {
    refuse(call, hello,
           text("its world size is {}, but that of node 0 is {}", shape_of(sizes),
                shape_of(nodes_.empty() ? std::vector{config_.world_size} : config_.node_sizes)));
  } else {
    candidates_[call] = {hello, call, Clock::now()};
  }
}

bool NodeRendezvous::hear(CallId call, const wire::Request* request) {
  const auto seated = node_at_.find(call);
  if (seated == node_at_.end() && !candidates_.contains(call)) return false;
  if (seated != node_at_.end()) nodes_[seated->second].heard_at = Clock::now();
  if (request == nullptr) {
    if (seated != node_at_.end()) nodes_[seated->second].call = 0;
    node_at_.erase(call);
    candidates_.erase(call);
  } else if (request->has_heartbeat()) {
    wire::Notice answer;
    wire::MissingNodes& missing_nodes = *answer.mutable_missing_nodes();
    for (int node = 0; node < std::ssize(nodes_) && !started_; ++node) {
      if (nodes_[node].call == 0) missing_nodes.add_nodes(node);
    }
    server_.send(call, answer);
  }
  return true;
}

bool NodeRendezvous::has_started_rank(CallId call, int rank) const {
  const auto seated = node_at_.find(call);
  return started_ && seated != node_at_.end() && node_of(rank) == seated->second;
}

void NodeRendezvous::reset_deadlines(Clock::time_point now) {
  for (Launcher& node : nodes_) node.heard_at = now;
  for (auto& [call, candidate] : candidates_) candidate.heard_at = now;
}

void NodeRendezvous::review(RankTable& table, Clock::time_point now) {
  if (nodes_.empty() || sessions_ended_at_) return;
  for (Launcher& node : nodes_) {
    if (started_ || seconds_between(node.heard_at, now) < config_.heartbeat_seconds) continue;
    node_at_.erase(std::exchange(node.call, 0));
  }
  place_candidates();
  if (!started_ && node_at_.size() == nodes_.size()) start(table);
}

/// One that comes too late for this attempt is left waiting, and calls again when it has ended.
void NodeRendezvous::place_candidates() {
  std::erase_if(candidates_, [&](const auto& entry) {
    const Launcher& candidate = entry.second;
    Launcher& node = nodes_[candidate.hello.node_rank()];
    if (node.call == 0 && !started_) {
      node = candidate;
      node.heard_at = Clock::now();
      node_at_[node.call] = static_cast<int>(node.hello.node_rank());
      log_event(title_of(node.hello) + " has joined");
      return true;
    }
    // One that is heard well after its rival came is alive, and the rival is no replacement.
    if (node.call == 0 || node.heard_at < candidate.heard_at + kSuspension) return false;
    refuse(candidate.call, candidate.hello,
           text("process {} on {} has already joined with --node_rank {}", node.hello.pid(),
                node.hello.host(), node.hello.node_rank()));
    return true;
  });
}

void NodeRendezvous::refuse(CallId call, const wire::Node& hello, const std::string& reason) {
  const std::string refusal = text("{} cannot join the job: {}", title_of(hello), reason);
  server_.send(call, notice_of({JobResult::Kind::kPeerFailure, "plait: " + refusal, 1}));
  warn_(refusal);
}

void NodeRendezvous::start(RankTable& table) {
  started_ = true;
  wire::Notice notice;
  wire::Start& start = *notice.mutable_start();
  start.set_attempt(config_.job_name);
  for (const Launcher& node : nodes_) {
    // A replacement, even of node 0, learns from the others how often the job has failed.
    start.set_restarts(std::max(start.restarts(), node.hello.restarts()));
    start.set_max_restarts(std::max(start.max_restarts(), node.hello.max_restarts()));
    if (start.hash_seed().empty()) start.set_hash_seed(node.hello.hash_seed());
    if (!is_loopback(node.hello.own_address())) outer_address_ = node.hello.master_address();
  }
  for (int rank = 0; rank < std::ssize(table); ++rank) {
    table[rank].hello.set_host(nodes_[node_of(rank)].hello.host() + suffix_for(rank));
  }
  for (const Launcher& node : nodes_) server_.send(node.call, notice);
}

int NodeRendezvous::node_of(int rank) const {
  return static_cast<int>(std::ranges::upper_bound(first_ranks_, rank) - first_ranks_.begin()) - 1;
}

std::string NodeRendezvous::suffix_for(int rank) const {
  return started_ ? text(" (node {})", node_of(rank)) : "";
}

std::optional<Fault> NodeRendezvous::find_lost(const RankTable& table,
                                               const std::optional<Fault>& lesser,
                                               Clock::time_point now) {
  for (int number = 0; number < std::ssize(nodes_) && started_; ++number) {
    Launcher& node = nodes_[number];
    const bool is_suspect =
        lesser && lesser->kind == Fault::Kind::kSilent && node_of(lesser->rank) == number;
    const double limit = config_.heartbeat_seconds * (is_suspect ? 0.5 : 1);
    if (node.call != 0 && seconds_between(node.heard_at, now) < limit) continue;
    Fault fault{Fault::Kind::kNodeLost, first_ranks_[number]};
    for (int rank = first_ranks_[number]; rank < first_ranks_[number + 1]; ++rank) {
      if (!table[rank].end) fault.ranks.push_back(rank);
    }
    if (fault.ranks.empty()) continue;
    fault.cause =
        text("{} was lost: {}", title_of(node.hello),
             node.call == 0 ? "its launcher has gone" : silence_for(config_.heartbeat_seconds));
    node_at_.erase(node.call);
    return fault;
  }
  return std::nullopt;
}

void NodeRendezvous::end_session(const wire::Notice& final_notice, Clock::time_point now) {
  if (sessions_ended_at_) return;
  sessions_ended_at_ = now;
  for (const Launcher& node : nodes_) server_.send(node.call, final_notice);
}

bool NodeRendezvous::is_over(Clock::time_point now) const {
  // A launcher hangs up once it has the final notice, which closing the server could take from it.
  return sessions_ended_at_ && (node_at_.empty() || now > *sessions_ended_at_ + kLinger);
}

}  // namespace plait
