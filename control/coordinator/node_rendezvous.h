#pragma once

#include <map>

#include "control/coordinator/rank_table.h"

namespace plait {

/// Where the launchers of a job on several machines meet, inside the coordinator. It starts the
/// attempt when each node has a launcher, and watches them from then on.
class NodeRendezvous {
 public:
  using Warn = std::function<void(const std::string&)>;

  NodeRendezvous(const JobConfig& config, RpcServer& server, Warn warn);

  void apply(CallId call, const wire::Node& hello);
  /// Notes that a call has spoken or, for null, ended. Says whether it is a launcher's.
  bool hear(CallId call, const wire::Request* request);
  /// Whether that launcher started `rank`.
  bool has_started_rank(CallId call, int rank) const;
  /// After a time in which the coordinator itself did not run.
  void reset_deadlines(Clock::time_point now);
  void review(RankTable& table, Clock::time_point now);

  bool has_started() const { return started_; }
  /// " (node 1)", or nothing in a job without nodes.
  std::string suffix_for(int rank) const;
  /// The address at which other machines reach this one, if any do.
  const std::string& outer_address() const { return outer_address_; }

  /// A node that has gone with ranks still running. `lesser` is what the rank table shows,
  /// which may be the first sign of that.
  std::optional<Fault> find_lost(const RankTable& table, const std::optional<Fault>& lesser,
                                 Clock::time_point now);

  void end_session(const wire::Notice& final_notice, Clock::time_point now);
  /// Whether every launcher that can hear it has had the final notice.
  bool is_over(Clock::time_point now) const;

 private:
  struct Launcher {
    wire::Node hello;
    CallId call = 0;  ///< Zero before it joins and after it has gone.
    Clock::time_point heard_at;
  };

  int node_of(int rank) const;
  void refuse(CallId call, const wire::Node& hello, const std::string& reason);
  void place_candidates();
  void start(RankTable& table);

  const JobConfig& config_;
  RpcServer& server_;
  const Warn warn_;
  std::vector<int> first_ranks_;  // Of each node, and then the world size.
  std::vector<Launcher> nodes_;
  std::map<CallId, int> node_at_;
  /// Those whose node is taken, or may be. `heard_at` stays the time when they came.
  std::map<CallId, Launcher> candidates_;
  std::string outer_address_;
  bool started_ = false;
  std::optional<Clock::time_point> sessions_ended_at_;
};

}  // namespace plait
