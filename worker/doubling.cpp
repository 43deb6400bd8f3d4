#include "worker/doubling.h"

#include <bit>

#include "boxing/relay.h"
#include "kernels/elementwise.h"
#include "worker/worker.h"

namespace plait {
namespace {

/// A parcel is passed on several times, which pays only while a message costs more than its bytes.
constexpr int64_t kLargestParcel = 1 << 10;

bool has_many_peers(const Worker& worker) {
  return worker.world().size() > boxing::kFewPeers && worker.dry_run() == nullptr;
}

/// Holds parcels as the rows of a table. Row i is for or from the rank that is i places away.
class Doubling {
 public:
  Doubling(Worker& worker, const Collective& collective, const TransferLabel& label, Digest call)
      : worker_(worker),
        collective_(collective),
        label_(label),
        tag_{call, label.meta.digest()},
        ranks_(worker.world().size()),
        table_(new_rows(ranks_)) {}

  /// Along a binomial tree, whose every subtree is a run of rows.
  void gather() {
    if (!is_root()) put(collective_.sends[0].tensor, 0);
    for (int step = 1; step < subtree(); step *= 2) receive(step, rows_of_child(step));
    if (!is_root()) return send(-step_to_parent(), rows(0, subtree()));
    for (const auto& [peer, tensor] : collective_.receives) take(distance_to(peer), tensor);
  }

  void scatter() {
    for (const auto& [peer, tensor] : collective_.sends) put(tensor, distance_to(peer));
    if (!is_root()) receive(-step_to_parent(), rows(0, subtree()));
    for (int step = std::bit_floor<unsigned>(subtree() - 1); step > 0; step /= 2) {
      send(step, rows_of_child(step));
    }
    if (!is_root()) take(0, collective_.receives[0].tensor);
  }

  /// Bruck's algorithm: a parcel makes one hop for each bit of its distance, and keeps its row.
  void all_to_all() {
    for (const auto& [peer, tensor] : collective_.sends) put(tensor, distance_to(peer));
    const Tensor leaving = new_rows(ranks_), arriving = new_rows(ranks_);
    for (int step = 1; step < ranks_; step *= 2) {
      std::vector<View> runs;
      for (int row = step; row < ranks_; row += 2 * step) {
        runs.push_back(rows(row, std::min(step, ranks_ - row)));
      }
      const auto packed = [&](const Tensor& buffer, int run) {
        return buffer.view().sliced(0, int64_t{run} * step, runs[run].shape[0]);
      };
      for (int run = 0; run < std::ssize(runs); ++run) copy(runs[run], packed(leaving, run));
      const int64_t count = (std::ssize(runs) - 1) * step + runs.back().shape[0];
      exchange({.sends = {{rank_at(step), tag_, leaving.view().sliced(0, 0, count)}},
                .receives = {{rank_at(-step), tag_, arriving.view().sliced(0, 0, count)}}});
      for (int run = 0; run < std::ssize(runs); ++run) copy(packed(arriving, run), runs[run]);
    }
    for (const auto& [peer, tensor] : collective_.receives) {
      take(ranks_ - distance_to(peer), tensor);
    }
  }

 private:
  int rank_at(int distance) const { return (worker_.rank() + distance + ranks_) % ranks_; }
  int distance_to(int rank) const { return (rank - worker_.rank() + ranks_) % ranks_; }

  bool is_root() const { return worker_.rank() == collective_.root; }
  int step_to_parent() const {
    return 1 << std::countr_zero<unsigned>(ranks_ - distance_to(collective_.root));
  }
  /// How many ranks it has, this one included.
  int subtree() const {
    return is_root() ? ranks_ : std::min(step_to_parent(), distance_to(collective_.root));
  }

  Tensor new_rows(int64_t count) const {
    const Dims shape{count, label_.meta.shape().product()};
    return Tensor::allocate(worker_, Meta(shape, label_.meta.dtype()));
  }
  View rows(int first, int count) const { return table_.view().sliced(0, first, count); }
  View rows_of_child(int step) const { return rows(step, std::min(step, subtree() - step)); }
  View parcel(int row) const {
    return View::dense(rows(row, 1).data, label_.meta.dtype(), label_.meta.shape());
  }

  void copy(const View& from, const View& to) { kernels::copy(worker_.stream(), from, to); }
  void put(const Tensor& tensor, int row) { copy(tensor.view(), parcel(row)); }
  void take(int row, const Tensor& tensor) { copy(parcel(row), tensor.view()); }

  void exchange(Exchange messages) {
    messages.labels = {label_};
    worker_.exchange(messages);
  }
  void send(int distance, const View& data) {
    exchange({.sends = {{rank_at(distance), tag_, data}}});
  }
  void receive(int distance, const View& data) {
    exchange({.receives = {{rank_at(distance), tag_, data}}});
  }

  Worker& worker_;
  const Collective& collective_;
  const TransferLabel& label_;
  const MessageTag tag_;
  const int ranks_;
  const Tensor table_;
};

}  // namespace

bool run_by_doubling(Worker& worker, const Collective& collective, const TransferLabel& label,
                     Digest call) {
  const std::string_view name = collective.name;
  const auto algorithm = name == "gather"       ? &Doubling::gather
                         : name == "scatter"    ? &Doubling::scatter
                         : name == "all_to_all" ? &Doubling::all_to_all
                                                : nullptr;
  if (algorithm == nullptr || !has_many_peers(worker) || label.meta.device() != DeviceType::kCpu ||
      label.meta.nbytes() > kLargestParcel) {
    return false;
  }
  (Doubling(worker, collective, label, call).*algorithm)();
  return true;
}

bool meet_by_doubling(Worker& worker) {
  if (!has_many_peers(worker)) return false;
  const Placement& world = worker.world();
  const int ranks = world.size();
  const MessageTag tag{mix(digest_of("barrier"), world.digest()), 0};
  const View nothing = View::dense(nullptr, DType::kUInt8, {0});
  // After each round, a rank has heard of twice as many that came before it.
  for (int step = 1; step < ranks; step *= 2) {
    worker.exchange(
        {.sends = {{(worker.rank() + step) % ranks, tag, nothing}},
         .receives = {{(worker.rank() - step + ranks) % ranks, tag, nothing}},
         .labels = {
             {.kind = "handshake", .op = "barrier", .site = worker.site(), .group = world}}});
  }
  worker.synchronize(DeviceType::kCpu);
  return true;
}

}  // namespace plait
