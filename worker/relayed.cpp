#include "worker/relayed.h"

#include "boxing/relay.h"
#include "kernels/elementwise.h"
#include "worker/worker.h"

namespace plait {
namespace {

Layout on_one(const Placement& group, int rank) {
  return Layout::broadcast(Placement(group.device(), {rank}, {1}));
}

bool relay_in_place(Worker& worker, const char* op, const Layout& from, const Layout& to,
                    const View& data, Digest call) {
  const RoutePtr route = worker.decisions().route(Meta(data.shape, data.dtype, from), to);
  if (!route->schedule.is_relayed) return false;
  boxing::Move move{route.get(), data, data, {call, 0}};
  worker.transfer({&move, 1}, op);
  return true;
}

/// The tensors for or from the ranks are the rows of one, which is gathered from `own` or summed
/// into it.
bool relay_rows(Worker& worker, const Collective& collective, const View& own, Digest call) {
  if (own.ndim() == kMaxDims) return false;
  const Placement& world = worker.world();
  const bool sums = collective.is_summed;
  const Layout split(world, {Sbp::split(0)});
  const Meta source(Dims{world.size()}.joined(own.shape), own.dtype,
                    sums ? Layout(world, {Sbp::partial_sum()}) : split);
  const RoutePtr route = worker.decisions().route(source, sums ? split : Layout::broadcast(world));
  if (!route->schedule.is_relayed) return false;

  const Dims row_shape = Dims{1}.joined(own.shape);
  const View own_row = own.expanded(row_shape);
  std::vector<View> rows(world.size(), own_row);
  for (const auto& [peer, tensor] : sums ? collective.sends : collective.receives) {
    rows[peer] = tensor.view().expanded(row_shape);
  }
  boxing::Move move{route.get(), own_row, own_row, {call, 0}};
  if (source.nbytes() > boxing::kMostSmallBytes) {
    (sums ? move.source_rows : move.target_rows) = rows;
    worker.transfer({&move, 1}, collective.name);
    return true;
  }
  // Small rows travel several to a message, so they must lie together.
  const Tensor stacked = Tensor::allocate(worker, Meta(source.shape(), own.dtype));
  const auto row = [&](int rank) { return stacked.view().sliced(0, rank, 1); };
  (sums ? move.source : move.target) = stacked.view();
  for (int rank = 0; sums && rank < world.size(); ++rank) {
    kernels::copy(worker.stream(), rows[rank], row(rank));
  }
  worker.transfer({&move, 1}, collective.name);
  for (int rank = 0; !sums && rank < world.size(); ++rank) {
    kernels::copy(worker.stream(), row(rank), rows[rank]);
  }
  return true;
}

}  // namespace

bool relay_collective(Worker& worker, const Collective& collective, Digest call) {
  const auto &sends = collective.sends, &receives = collective.receives;
  const Placement& world = worker.world();
  const std::string_view name = collective.name;
  const Tensor& own = (receives.empty() || name == "all_gather" ? sends : receives)[0].tensor;
  if (world.size() <= 2 || own.device() != DeviceType::kCpu) return false;
  if (name == "broadcast") {
    return relay_broadcast(worker, collective.name, world, collective.root, own.view(), call);
  }
  if (name == "reduce") {
    return relay_in_place(worker, collective.name, Layout(world, {Sbp::partial_sum()}),
                          on_one(world, collective.root), own.view(), call);
  }
  return (name == "all_gather" || name == "reduce_scatter") &&
         relay_rows(worker, collective, own.view(), call);
}

bool relay_broadcast(Worker& worker, const char* op, const Placement& group, int root,
                     const View& data, Digest call) {
  return group.size() > 2 &&
         relay_in_place(worker, op, on_one(group, root), Layout::broadcast(group), data, call);
}

}  // namespace plait
