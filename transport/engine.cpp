#include "transport/engine.h"

#include <sched.h>

#include <cstring>

#include "control/rank/timeline.h"
#include "control/system.h"
#include "core/error.h"
#include "transport/strided_copy.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

/// Waking a sleeper takes tens of microseconds, and its peer then sleeps in turn; a longer spin
/// keeps two ranks out of that rut. Its later part yields, in case the peer needs this very core.
constexpr auto kBusySpin = 5us, kSpin = 200us;
constexpr int kQuickPolls = 64, kMostYields = 128;

struct Header {
  uint64_t sequence;
  int64_t bytes;
  MessageTag tag;
};
static_assert(sizeof(Header) <= kCell);

Timeline::Activity activity_of(const Exchange& exchange) {
  const TransferLabel label = exchange.labels.empty() ? TransferLabel() : exchange.labels[0];
  int64_t received = 0;
  for (const Receive& receive : exchange.receives) received += receive.data.nbytes();
  return {"transfer", label.kind, label.site, label.op, received};
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Engine::Engine(JobClient& job_client, std::unique_ptr<Fabric> fabric)
    : job_client_(job_client), fabric_(std::move(fabric)), peers_(job_client.config().world_size) {}

void Engine::open() {
  const std::vector<int>& machines = job_client_.machines();
  may_spin_ = std::ranges::count(machines, machines[job_client_.config().rank]) <= cores_of_job();
  fabric_->open();
  is_open_ = true;
}

void Engine::run(const Exchange& exchange) {
  job_client_.require_job();
  if (interrupted_) {
    fail("rank {} cannot communicate any more: an earlier transfer was interrupted half-way",
         job_client_.config().rank);
  }
  std::optional<Timeline::Span> timed;
  if (Timeline* timeline = job_client_.timeline()) timed.emplace(*timeline, activity_of(exchange));
  try {
    if (!is_open_) open();
    begin(exchange);
    drive();
  } catch (...) {
    interrupted_ = true;
    for (const Peer& peer : peers_) {
      if (peer.sender != nullptr) peer.sender->withdraw();
    }
    job_client_.record_progress();
    throw;
  }
}

const TransferLabel& Engine::label(int index) const {
  return index < std::ssize(exchange_->labels) ? exchange_->labels[index] : no_label_;
}

void Engine::begin(const Exchange& exchange) {
  exchange_ = &exchange;
  sends_.clear();
  receives_.clear();
  for (const Send& send : exchange.sends) {
    sends_.push_back({job_client_.record_send(send.peer, label(send.label)), send.data.nbytes()});
  }
  for (const Receive& receive : exchange.receives) receives_.push_back({0, receive.data.nbytes()});

  // Backwards, so that each link's list starts at its first message.
  const auto enlist = [&](int rank, int index, int Peer::*head, Progress& progress) {
    Peer& peer = peers_[rank];
    if (peer.send < 0 && peer.receive < 0) active_.push_back(rank);
    progress.next = std::exchange(peer.*head, index);
  };
  for (int i = std::ssize(sends_) - 1; i >= 0; --i) {
    enlist(exchange.sends[i].peer, i, &Peer::send, sends_[i]);
  }
  for (int i = std::ssize(receives_) - 1; i >= 0; --i) {
    enlist(exchange.receives[i].peer, i, &Peer::receive, receives_[i]);
  }
  std::reverse(active_.begin(), active_.end());
  choose_single_copies();
}

/// An offer makes a send wait for its receiver, so it is only for a peer that is waited for anyway.
/// Two ranks that reduce in place could not begin without the slack of a copy.
void Engine::choose_single_copies() {
  constexpr int64_t kWorthOffering = 16 * 1024;
  for (size_t i = 0; i < sends_.size(); ++i) {
    const Send& send = exchange_->sends[i];
    sends_[i].may_offer = sends_[i].bytes >= kWorthOffering && peers_[send.peer].receive >= 0 &&
                          send.data.is_contiguous();
  }
  for (const Receive& receive : exchange_->receives) {
    if (receive.after_send >= 0) sends_[receive.after_send].may_offer = false;
  }
}

void Engine::drive() {
  Clock::time_point idle_since;
  bool was_moving = true, slept = false;
  int polls = 0;
  std::optional<Timeline::Span> waiting;
  while (true) {
    bool moved = false;
    for (int rank : active_) moved |= push(rank);
    for (int rank : active_) moved |= pull(rank);
    if (moved) {
      if (std::exchange(slept, false)) job_client_.record_progress();
      was_moving = true;
      polls = 0;
      waiting.reset();
      std::erase_if(active_, [&](int rank) {
        return peers_[rank].send < 0 && peers_[rank].receive < 0 && !peers_[rank].unflushed;
      });
      if (active_.empty()) return;
      continue;
    }
    // The answer to a small message often comes sooner than the clock can be read a few times.
    if (may_spin_ && ++polls < kQuickPolls) continue;
    const Clock::time_point now = Clock::now();
    if (std::exchange(was_moving, false)) idle_since = now;
    const auto idle = std::chrono::duration_cast<std::chrono::microseconds>(now - idle_since);
    if (may_spin_ && idle < kBusySpin) {
      relax();
      continue;
    }
    if (Timeline* timeline = job_client_.timeline(); timeline != nullptr && !waiting) {
      waiting.emplace(*timeline, Timeline::Activity{"wait", "wait", label(0).site});
    }
    if (may_spin_ && idle < kSpin) {
      sched_yield();
    } else if (may_spin_ || ++polls > kMostYields || !give_way()) {
      sleep(idle);
      slept = true;
    }
  }
}

/// With more ranks than cores, handing the core to a peer is several times cheaper than sleeping.
/// But a process that computes keeps it for its whole slice, whereas a sleeper is woken at once.
bool Engine::give_way() {
  constexpr Clock::duration kKept = 1ms, kLongestPause = 100ms;
  const Clock::time_point before = Clock::now();
  if (before < no_yield_until_) return false;
  sched_yield();
  if (const Clock::time_point after = Clock::now(); after - before > kKept) {
    no_yield_until_ = after + std::min(4 * (after - before), kLongestPause);
  }
  return true;
}

bool Engine::push(int rank) {
  Peer& peer = peers_[rank];
  if (peer.send < 0 && !peer.unflushed) return false;
  if (peer.sender == nullptr) peer.sender = fabric_->connect(rank);
  if (peer.sender == nullptr) return false;
  bool moved = false;
  while (peer.send >= 0) {
    const Send& send = exchange_->sends[peer.send];
    Progress& progress = sends_[peer.send];
    peer.last_label = send.label;
    if (!progress.begun) {
      const std::span<std::byte> room = peer.sender->writable();
      if (room.empty()) break;
      const Header header{progress.sequence, progress.bytes, send.tag};
      std::memcpy(room.data(), &header, sizeof header);
      peer.sender->commit(kCell);
      moved = progress.begun = true;
    }
    moved |= push_elements(*peer.sender, send, progress);
    // A long message goes a piece at a time, in turn with the other links.
    if (progress.done < progress.bytes) break;
    peer.send = progress.next;
  }
  const bool was_unflushed = std::exchange(peer.unflushed, !peer.sender->flush());
  return moved || (was_unflushed && !peer.unflushed);
}

bool Engine::push_elements(Sender& sender, const Send& send, Progress& progress) {
  const size_t left = progress.bytes - progress.done;
  if (left == 0) return false;
  constexpr size_t kWorthWriting = 16 * 1024;
  size_t taken = 0;
  if (progress.may_offer && left >= kCell) {
    taken = sender.offer({send.data.data + progress.done, whole_cells(left)});
  } else if (left >= kWorthWriting && send.data.is_contiguous()) {
    taken = sender.write({send.data.data + progress.done, whole_cells(left)});
  } else if (const std::span<std::byte> room = sender.writable(); !room.empty()) {
    const int64_t size = size_of(send.data.dtype);
    taken = std::min(room.size(), left);
    copy_to_dense(send.data, progress.done / size, taken / size, room.data());
    sender.commit(padded(taken));
  }
  progress.done += taken;
  return taken > 0;
}

bool Engine::pull(int rank) {
  Peer& peer = peers_[rank];
  if (peer.receive < 0) return false;
  if (peer.receiver == nullptr) peer.receiver = fabric_->accept(rank);
  if (peer.receiver == nullptr) return false;
  bool moved = false;
  while (peer.receive >= 0) {
    Progress& progress = receives_[peer.receive];
    if (!progress.begun) {
      const std::span<const std::byte> arrived = peer.receiver->readable();
      if (arrived.empty()) break;
      progress.sequence = peer.received;
      check_header(peer.receive, arrived.data());
      peer.receiver->consume(kCell);
      moved = progress.begun = true;
    }
    moved |= pull_elements(*peer.receiver, exchange_->receives[peer.receive], progress);
    if (progress.done < progress.bytes) break;
    peer.received = job_client_.record_receipt(rank) + 1;
    peer.receive = progress.next;
  }
  return moved;
}

void Engine::check_header(int index, const std::byte* cell) {
  const Receive& receive = exchange_->receives[index];
  const Progress& progress = receives_[index];
  Header header;
  std::memcpy(&header, cell, sizeof header);
  const bool same_kind = header.sequence == progress.sequence && header.bytes == progress.bytes &&
                         header.tag.structure == receive.tag.structure;
  std::optional<Digest>* adopted = receive.adopted_value;
  if (same_kind && adopted != nullptr && !*adopted) *adopted = header.tag.value;
  if (same_kind && header.tag.value == (adopted ? **adopted : receive.tag.value)) return;

  Mismatch mismatch{receive.peer, progress.sequence, label(receive.label), progress.bytes,
                    header.bytes};
  for (int other = 0; same_kind && adopted != nullptr && other < std::ssize(receives_); ++other) {
    const Receive& earlier = exchange_->receives[other];
    if (earlier.adopted_value != adopted || !receives_[other].begun) continue;
    if (earlier.peer == receive.peer) continue;
    mismatch.first_sender = earlier.peer;
    mismatch.first_sequence = receives_[other].sequence;
  }
  job_client_.record_progress();
  job_client_.report(mismatch);
}

int64_t Engine::allowance(const Receive& receive, const Progress& progress) const {
  int64_t limit = progress.bytes;
  const auto stay_behind = [&](const Progress& other, DType dtype) {
    if (other.done == other.bytes) return;
    limit = std::min<int64_t>(
        limit, whole_cells(other.done / size_of(dtype) * size_of(receive.data.dtype)));
  };
  if (const int index = receive.after_receive; index >= 0) {
    stay_behind(receives_[index], exchange_->receives[index].data.dtype);
  }
  if (const int index = receive.after_send; index >= 0) {
    stay_behind(sends_[index], exchange_->sends[index].data.dtype);
  }
  return limit - progress.done;
}

bool Engine::pull_elements(Receiver& receiver, const Receive& receive, Progress& progress) {
  const size_t allowed = allowance(receive, progress);
  if (allowed == 0) return false;
  constexpr size_t kWorthReading = 16 * 1024;
  size_t taken = 0;
  if (allowed >= kWorthReading && !receive.base && receive.data.is_contiguous()) {
    taken = receiver.read({receive.data.data + progress.done, whole_cells(allowed)});
  } else if (const std::span<const std::byte> arrived = receiver.readable(); !arrived.empty()) {
    const int64_t size = size_of(receive.data.dtype);
    taken = std::min(arrived.size(), allowed);
    if (receive.base) {
      reduce_from_dense(receive.reduction, *receive.base, arrived.data(), receive.data,
                        progress.done / size, taken / size);
    } else {
      copy_from_dense(arrived.data(), receive.data, progress.done / size, taken / size);
    }
    receiver.consume(padded(taken));
  }
  progress.done += taken;
  return taken > 0;
}

void Engine::sleep(std::chrono::microseconds idle) {
  awaited_.clear();
  stalled_.clear();
  int waiting_in = 0;
  for (int rank : active_) {
    const Peer& peer = peers_[rank];
    if (peer.send >= 0 || peer.unflushed) {
      if (awaited_.empty()) {
        waiting_in = peer.send >= 0 ? exchange_->sends[peer.send].label : peer.last_label;
      }
      awaited_.push_back({rank, true, peer.sender && peer.sender->is_broken()});
      if (peer.sender) stalled_.push_back(peer.sender);
    }
    if (peer.receive < 0) continue;
    // A receive that another message holds back is not waiting for its own peer.
    const Receive& receive = exchange_->receives[peer.receive];
    if (receives_[peer.receive].begun && allowance(receive, receives_[peer.receive]) == 0) continue;
    if (awaited_.empty()) waiting_in = receive.label;
    awaited_.push_back({rank, false, peer.receiver && peer.receiver->is_broken()});
    if (peer.receiver) stalled_.push_back(peer.receiver);
  }
  PLAIT_ASSERT(!awaited_.empty());
  job_client_.wait(label(waiting_in), awaited_, [this, idle] { fabric_->sleep(stalled_, idle); });
}

}  // namespace plait
