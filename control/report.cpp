#include "control/report.h"

#include <algorithm>
#include <cstring>

#include "control/diagnosis.h"
#include "control/lineage.h"
#include "control/prose.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr int kMostRows = 10;

struct Draft {
  std::string cause;
  std::vector<Row> rows;
  std::vector<int> covered;  ///< Ranks that need no further row.
  Lines notes;
  int traced_rank = -1;
};

/// The first column is as wide as "ranks 0-3" at least, so that all reports look alike.
std::string row_title(const std::vector<int>& ranks) { return text("{:9}", name_ranks(ranks)); }

std::string kind_of(const wire::Call& call) {
  return with_article(call.kind().empty() ? "transfer" : call.kind());
}

std::vector<int> awaited_by(const Seat& seat) {
  std::vector<int> peers;
  for (const wire::Awaited& one : seat.pulse.wait().awaited()) peers.push_back(one.peer());
  return peers;
}

std::string describe(const ProcessEnd& end) {
  if (end.signal == 0) return text("exited with status {}", end.status);
  const char* name = sigabbrev_np(end.signal);
  return name ? text("was killed by SIG{}", name) : text("was killed by signal {}", end.signal);
}

/// The line where a rank is, or else the last one where it is known to have been.
std::string line_of(const Seat& seat) {
  if (seat.is_waiting()) return seat.pulse.wait().call().line();
  if (!seat.evidence.line().empty()) return seat.evidence.line();
  // Only a parting's pulse is sure to be up to date once the rank has gone.
  const char* hedge = seat.parting || seat.call != 0 ? "after " : "last seen at ";
  return seat.pulse.last_line().empty() ? "" : hedge + seat.pulse.last_line();
}

std::string activity_of(const Seat& seat) {
  if (seat.parting && seat.parting->kind() == wire::Parting::RAISED) {
    return "raised " + seat.parting->message();
  }
  if (seat.end && seat.end->code() != 0) return describe(*seat.end);
  if (seat.has_left()) return "finished";
  if (seat.stopped) return "stopped";
  if (!seat.joined) return "not in the job yet";
  if (seat.call == 0) return "gone";
  if (!seat.is_waiting()) return "running";
  const wire::Wait& wait = seat.pulse.wait();
  return text("waiting in {} for {}", kind_of(wait.call()), name_ranks(awaited_by(seat)));
}

/// Line, op, tensor and activity.
Row state_of(const Seat& seat) {
  if (!seat.is_waiting()) {
    return line_of(seat).empty() ? Row{activity_of(seat)} : Row{line_of(seat), activity_of(seat)};
  }
  const wire::Call& call = seat.pulse.wait().call();
  return {call.line(), call.op(), call.tensor(), activity_of(seat)};
}

/// Ranks in the same state share a row.
void add_other_ranks(Draft& draft, const Roster& roster) {
  std::vector<std::pair<Row, std::vector<int>>> groups;
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    if (std::ranges::find(draft.covered, rank) != draft.covered.end()) continue;
    const Row state = state_of(roster[rank]);
    auto group = std::ranges::find_if(groups, [&](const auto& one) { return one.first == state; });
    if (group == groups.end()) group = groups.insert(group, {state, {}});
    group->second.push_back(rank);
  }
  for (auto& [row, ranks] : groups) {
    row.insert(row.begin(), row_title(ranks));
    draft.rows.push_back(row);
  }
}

/// One of the two ranks in a disagreement.
struct Party {
  int rank;
  const wire::Call& call;
  uint64_t bytes;
};

/// Line, op and tensor, and whatever else sets the call apart from the other's.
Row row_for(const Party& party, const Party& other) {
  const wire::Call& call = party.call;
  if (call.line().empty()) return {row_title({party.rank}), "a call that is no longer on record"};
  const auto differ = [](const std::string& a, const std::string& b) {
    return a != b && !a.empty() && !b.empty();
  };
  std::string what = call.tensor();
  if (differ(call.placement(), other.call.placement())) {
    what += " on ranks " + call.placement();
  }
  if (differ(call.target(), other.call.target())) what += " to " + call.target();
  if (call.tensor() == other.call.tensor() && call.target() == other.call.target() &&
      party.bytes != other.bytes) {
    what += text("{}{} bytes", what.empty() ? "" : ", ", party.bytes);
  }
  Row row{row_title({party.rank}), call.line(), call.op(), what};
  if (call.kind() != other.call.kind()) row.push_back("in " + kind_of(call));
  return row;
}

constexpr const char* kBothMadeBoth =
    "  both ranks made both tensors: a call was skipped, or the order differs";

Lines explain(const Divergence& found, int first_rank, int second_rank) {
  const auto place = [](const wire::Op& op) { return text("{}, in {}()", op.line(), op.name()); };
  const wire::Op *first = found.first, *second = found.second;
  if (!first && !second) return {};
  if (!first || !second) {
    return {text("  they first differ at {}, which only rank {} applied to this tensor",
                 place(first ? *first : *second), first ? first_rank : second_rank)};
  }
  if (found.swapped) {
    return {text("  rank {} passes the tensor from {}", first_rank, place(*first)),
            text("  rank {} passes the tensor from {}", second_rank, place(*second)),
            kBothMadeBoth};
  }
  if (place(*first) != place(*second)) {
    return {text("  they first differ at {} on rank {}, and at {} on rank {}", place(*first),
                 first_rank, place(*second), second_rank)};
  }
  Lines lines{"  they first differ at " + place(*first)};
  if (first->result() != second->result()) {
    lines.push_back(text("    rank {} makes {}", first_rank, first->result()));
    lines.push_back(text("    rank {} makes {}", second_rank, second->result()));
  } else if (first->scalars() != second->scalars()) {
    lines.push_back(text("    rank {} passes {}", first_rank, first->scalars()));
    lines.push_back(text("    rank {} passes {}", second_rank, second->scalars()));
  } else {
    lines.push_back("    its arguments, its data or the random seed differ");
  }
  return lines;
}

bool has_id(const wire::Call& call) { return call.id().structure() != 0; }

bool is_read(const wire::Call& call) { return call.op() == "read"; }

constexpr const char* kReadOnAll =
    "  every rank must take part: read the value on all ranks, then print or save it on one";

/// For a call that `rank` makes while a rank that it needs is elsewhere.
Lines explain_lone_call(int rank, const wire::Call& call) {
  if (!is_read(call)) return {};
  return {text("  rank {} reads a value at {}, and not all ranks do", rank, call.line()),
          kReadOnAll};
}

Lines explain_mismatch(const Party& first, const Party& second, const Roster& roster) {
  const wire::Call &a = first.call, &b = second.call;
  if (a.line().empty() || b.line().empty()) return {};
  // Two calls move two tensors. That those differ is no fault of the lines that made them.
  if (a.line() != b.line() || a.op() != b.op()) {
    if (is_read(a) != is_read(b)) {
      const Party& reader = is_read(a) ? first : second;
      return explain_lone_call(reader.rank, reader.call);
    }
    return {
        "  the ranks are at different calls, so one has skipped a call or a read of the other's",
        kReadOnAll};
  }
  if (!has_id(a) || !has_id(b)) return {};
  const Lineage of_first{a.id(), roster[first.rank].evidence};
  const Lineage of_second{b.id(), roster[second.rank].evidence};
  const Divergence found = find_divergence(of_first, of_second);
  const bool first_passed = was_passed_over(of_first, of_second, a.line());
  const bool second_passed = was_passed_over(of_second, of_first, a.line());
  Lines lines = explain(found, first.rank, second.rank);
  if (!found.swapped && !first_passed && !second_passed) return lines;
  if (first_passed != second_passed) {
    lines = {text("  rank {} made the tensor that rank {} passes here too, but skipped this call",
                  first_passed ? second.rank : first.rank,
                  first_passed ? first.rank : second.rank)};
  } else if (!found.swapped) {
    lines = {kBothMadeBoth};
  }
  if (is_read(a)) lines.emplace_back(kReadOnAll);
  return lines;
}

/// The first of `ranks` that waits in a read, unless another waits in the same one.
Lines explain_lone_read(const std::vector<int>& ranks, const Roster& roster) {
  const auto call_of = [&](int rank) -> const wire::Call& {
    return roster[rank].pulse.wait().call();
  };
  const auto reader = std::ranges::find_if(ranks, [&](int rank) { return is_read(call_of(rank)); });
  if (reader == ranks.end()) return {};
  const auto is_there = [&](int rank) { return call_of(rank).line() == call_of(*reader).line(); };
  if (std::ranges::count_if(ranks, is_there) > 1) return {};
  return explain_lone_call(*reader, call_of(*reader));
}

Draft draft_mismatch(const Fault& fault, const Roster& roster) {
  const wire::Mismatch& mismatch = fault.mismatch;
  const wire::Call& expected = mismatch.expected();
  const int sender = mismatch.message().sender();
  const Party sending{sender, roster[sender].evidence.sent(), mismatch.sent_bytes()};
  // A receiver that had the value from another sender is only the witness.
  const int rival = mismatch.has_adopted_from() ? mismatch.adopted_from().sender() : fault.rank;
  const Party expecting{rival, rival == fault.rank ? expected : roster[rival].evidence.sent(),
                        mismatch.expected_bytes()};
  const Party& first = sender < rival ? sending : expecting;
  const Party& second = sender < rival ? expecting : sending;

  Draft draft{.cause = "ranks disagree at " + kind_of(expected)};
  if (!expected.group().empty()) draft.cause += " on ranks " + expected.group();
  draft.rows = {row_for(first, second), row_for(second, first)};
  draft.covered = {first.rank, second.rank};
  draft.notes = explain_mismatch(first, second, roster);
  draft.traced_rank = fault.rank;
  return draft;
}

Draft draft_exception(const Fault& fault, const Roster& roster) {
  const std::string& exception = roster[fault.rank].parting->message();
  Draft draft{.traced_rank = fault.rank};
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    const auto& parting = roster[rank].parting;
    if (parting && parting->message() == exception) draft.covered.push_back(rank);
  }
  draft.cause = text("{} raised {}", name_ranks(draft.covered), exception);
  return draft;
}

/// For a rank that can no longer speak for itself.
Draft draft_loss(int rank, const std::string& cause, const Roster& roster) {
  const Seat& seat = roster[rank];
  Draft draft{.cause = text("rank {} {}", rank, cause), .covered = {rank}};
  std::string where = text("process {} on {}", seat.hello.pid(), seat.hello.host());
  if (!seat.pulse.last_line().empty()) where += ", last seen at " + seat.pulse.last_line();
  draft.rows.push_back({row_title({rank}), where});
  const auto waiter = std::ranges::find_if(
      roster, [&](const Seat& other) { return &other != &seat && other.is_waiting(); });
  if (waiter != roster.end()) draft.traced_rank = static_cast<int>(waiter - roster.begin());
  return draft;
}

Draft draft_lost_node(const Fault& fault, const Roster& roster) {
  Draft draft{.cause = fault.cause, .covered = fault.ranks};
  const std::string& line = roster[fault.ranks.front()].pulse.last_line();
  draft.rows = {{row_title(fault.ranks), line.empty() ? "lost" : "lost, last seen at " + line}};
  return draft;
}

Draft draft_broken_link(const Fault& fault, const Roster& roster) {
  const wire::Hello &near = roster[fault.rank].hello, &far = roster[fault.other].hello;
  const auto title = [&](const wire::Hello& hello) {
    return text("rank {}{}", hello.rank(),
                near.machine() == far.machine() ? "" : " on " + hello.host());
  };
  return {.cause = text("{} has lost its connection to {}", title(near), title(far)),
          .traced_rank = fault.rank};
}

Draft draft_left_early(const Fault& fault, const Roster& roster) {
  const Seat& other = roster[fault.other];
  const std::vector<int> awaited = other.is_waiting() ? awaited_by(other) : std::vector<int>{};
  if (std::ranges::find(awaited, fault.rank) != awaited.end()) {
    return {.cause = text("rank {} has finished, but rank {} still waits for it", fault.rank,
                          fault.other),
            .notes = explain_lone_read({fault.other}, roster),
            .traced_rank = fault.other};
  }
  Draft draft{.cause = text("rank {} has finished without receiving a message that rank {} sent",
                            fault.rank, fault.other)};
  if (other.evidence.has_sent()) {
    const wire::Call& call = other.evidence.sent();
    draft.rows = {{row_title({fault.other}), call.line(), call.op(), call.tensor(),
                   "sent it in " + kind_of(call)}};
    draft.covered = {fault.other};
    draft.notes = explain_lone_call(fault.other, call);
  }
  return draft;
}

Draft draft_slow(int rank, const Roster& roster) {
  std::vector<int> slow = ranks_holding_up(roster, rank);
  if (slow.empty()) slow = awaited_by(roster[rank]);
  // The wait may have ended while the ranks were being asked.
  if (slow.empty() || !roster[rank].is_waiting()) {
    return {.cause = text("rank {} has had to wait too long", rank)};
  }
  return {.cause = text("rank {} has waited {:.0f} s for {}", rank,
                        roster[rank].pulse.wait().seconds(), name_ranks(slow)),
          .traced_rank = slow.front()};
}

Draft draft_for(const Fault& fault, const Roster& roster) {
  const Seat& seat = roster[fault.rank];
  switch (fault.kind) {
    case Fault::Kind::kMismatch:
      return draft_mismatch(fault, roster);
    case Fault::Kind::kRaised:
    case Fault::Kind::kAborted:
      return draft_exception(fault, roster);
    case Fault::Kind::kEnded:
      return draft_loss(fault.rank, describe(*seat.end), roster);
    case Fault::Kind::kDisconnected:
      return draft_loss(fault.rank, "was lost: its process ended without leaving the job", roster);
    case Fault::Kind::kSilent:
      return draft_loss(fault.rank,
                        text("was lost: it has been {} for {:g} s (PLAIT_HEARTBEAT_SECONDS)",
                             seat.stopped ? "stopped" : "silent", seat.hello.heartbeat_seconds()),
                        roster);
    case Fault::Kind::kLeftEarly:
      return draft_left_early(fault, roster);
    case Fault::Kind::kDeadlock:
      return {.cause = text("deadlock: {} wait for each other", name_ranks(fault.ranks)),
              .notes = explain_lone_read(fault.ranks, roster),
              .traced_rank = fault.rank};
    case Fault::Kind::kBrokenLink:
      return draft_broken_link(fault, roster);
    case Fault::Kind::kNodeLost:
      return draft_lost_node(fault, roster);
    case Fault::Kind::kTimeout:
      break;
  }
  Draft draft = draft_slow(fault.rank, roster);
  draft.cause += ", which is the limit (PLAIT_TIMEOUT_SECONDS)";
  return draft;
}

/// A rank's frames are indented. A last line that is not names the exception that it is handling.
std::pair<Lines, std::string> stack_and_exception(const Seat& seat) {
  Lines stack = split_lines(seat.evidence.traceback());
  if (stack.size() < 2 || stack.back().starts_with(' ')) return {stack, ""};
  const std::string exception = stack.back();
  stack.pop_back();
  return {stack, exception};
}

/// A transfer in a `finally` block fails before the exception that led there is ever shown.
void add_exceptions_in_hand(Draft& draft, const Roster& roster) {
  constexpr int kMostExceptions = 3;
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    const std::string exception = stack_and_exception(roster[rank]).second;
    if (exception.empty() || roster[rank].has_left()) continue;
    auto group = std::ranges::find_if(groups, [&](auto& one) { return one.first == exception; });
    if (group == groups.end()) group = groups.insert(group, {exception, {}});
    group->second.push_back(rank);
  }
  groups.resize(std::min<size_t>(groups.size(), kMostExceptions));
  Lines lines;
  for (const auto& [exception, ranks] : groups) {
    lines.push_back(text("  {} came here while handling {}", name_ranks(ranks), exception));
  }
  draft.notes.insert(draft.notes.begin(), lines.begin(), lines.end());
}

Lines summary_of(Draft draft, const Roster& roster) {
  add_other_ranks(draft, roster);
  add_exceptions_in_hand(draft, roster);
  Lines lines = shortened(tabulate(draft.rows, "  "), kMostRows, kMostRows - 1);
  lines.insert(lines.begin(), "plait: " + draft.cause);
  lines.insert(lines.end(), draft.notes.begin(), draft.notes.end());
  return lines;
}

}  // namespace

Verdict judge(const Fault& fault, const Roster& roster) {
  const Seat& seat = roster[fault.rank];
  if (fault.kind == Fault::Kind::kAborted) {
    return {Verdict::Kind::kAbort, seat.parting->message(), seat.parting->status()};
  }
  const Draft draft = draft_for(fault, roster);
  Lines lines = summary_of(draft, roster);
  if (draft.traced_rank >= 0) {
    const Seat& traced = roster[draft.traced_rank];
    Lines traceback = traced.parting ? split_lines(traced.parting->traceback())
                                     : stack_and_exception(traced).first;
    if (!traceback.empty()) {
      lines.push_back(text("Traceback of rank {} (most recent call last):", draft.traced_rank));
      constexpr int kOutermostLines = 4;
      traceback = shortened(traceback, kMostReportLines - lines.size(), kOutermostLines);
      lines.insert(lines.end(), traceback.begin(), traceback.end());
    }
  }
  const bool disagree =
      fault.kind == Fault::Kind::kMismatch || fault.kind == Fault::Kind::kDeadlock;
  Verdict verdict{disagree ? Verdict::Kind::kDisagreement : Verdict::Kind::kPeerFailure,
                  join_lines(lines)};
  if (fault.kind == Fault::Kind::kEnded) verdict.status = seat.end->code();
  if (fault.kind == Fault::Kind::kRaised) {
    verdict.status = std::max(seat.parting->status(), 1);
    verdict.exception = seat.parting->message();
  }
  return verdict;
}

std::string slow_rank_warning(int rank, const Roster& roster) {
  Draft draft = draft_slow(rank, roster);
  draft.cause = "warning: " + draft.cause;
  return join_lines(summary_of(draft, roster));
}

std::string status_table(const Roster& roster) {
  std::vector<Row> rows{{"rank", "host", "pid", "line", "state"}};
  for (int rank = 0; rank < std::ssize(roster); ++rank) {
    const Seat& seat = roster[rank];
    std::string activity = activity_of(seat);
    if (seat.is_waiting()) activity += text(" ({:.0f} s)", seat.pulse.wait().seconds());
    const bool known = seat.hello.pid() != 0;
    rows.push_back({std::to_string(rank), known ? seat.hello.host() : "?",
                    known ? std::to_string(seat.hello.pid()) : "?",
                    line_of(seat).empty() ? "?" : line_of(seat), activity});
  }
  return join_lines(tabulate(rows, ""));
}

std::string lone_report(const std::string& cause, int rank, const wire::Pulse& pulse) {
  Seat seat{.joined = true, .call = 1};
  seat.pulse = pulse;
  Row row = state_of(seat);
  row.insert(row.begin(), row_title({rank}));
  return text("plait: {}\n{}", cause, tabulate({row}, "  ").front());
}

}  // namespace plait
