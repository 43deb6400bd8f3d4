#include "graph/trace/replicas.h"

#include <map>
#include <set>

#include "graph/compile.h"
#include "worker/comm/pod.h"
#include "worker/dispatch/recorder.h"
#include "worker/dry_run/view_chain.h"
#include "worker/layout/box.h"
#include "worker/layout/redistribute.h"
#include "worker/tensor/views.h"

namespace plait::graph {
namespace {

/// Takes the local tensors as the parts of a sum, or those of rank 0 as the whole value.
std::vector<Tensor> broadcast_from(std::span<const Tensor> locals, bool takes_first) {
  std::vector<Tensor> globals;
  std::vector<Layout> targets;
  for (const Tensor& local : locals) {
    sync_view(local);
    Worker& worker = local.worker();
    const Placement all = worker.world().on(local.device());
    const Layout source = takes_first ? Layout::broadcast({local.device(), {0}, {1}})
                                      : Layout(all, Layout::broadcast(all).dual().sbp());
    // A variable must not be global on some ranks and local on others.
    const Tensor region = takes_first ? local.dense_copy() : local;
    globals.push_back(from_region(worker, region, Meta(local.shape(), local.dtype(), source), {}));
    targets.push_back(Layout::broadcast(all));
  }
  box_in_buckets(globals, targets, "DistributedDataParallel");
  for (Tensor& global : globals) global = to_local(global);
  return globals;
}

}  // namespace

std::vector<Tensor> sum_over_ranks(std::span<const Tensor> addends) {
  return broadcast_from(addends, false);
}

void take_from_first_rank(std::span<const Tensor> tensors) {
  const std::vector<Tensor> values = broadcast_from(tensors, true);
  // As in an eager pass, this is no change to what autograd has saved.
  for (size_t i = 0; i < tensors.size(); ++i) copy_region(values[i], values[i].view(), tensors[i]);
}

std::vector<bool> share_memory(std::span<const Tensor> parameters, std::span<const Tensor> held) {
  Worker& worker = parameters[0].worker();
  std::map<const History*, std::set<const TensorState*>> users;
  std::vector<plan::Buffer> buffers;
  for (const Tensor& tensor : held) {
    users[&tensor.history()].insert(tensor.operator->());
    buffers.push_back({.meta = tensor.meta()});
  }
  const Placement group = ranks_of(buffers, worker.rank());
  const size_t count = parameters.size();
  std::vector<uint8_t> flags(count * (group ? group.size() : 1));
  for (size_t i = 0; i < count; ++i) {
    const Tensor& x = parameters[i];
    const int64_t nbytes = worker.dry_run() != nullptr ? storage_bytes(x, x.placement().ranks()[0])
                                                       : x->storage->buffer.nbytes();
    const int holder = worker.dry_run() != nullptr ? x.placement().ranks()[0] : worker.rank();
    const bool is_part =
        is_held(x.meta(), holder) && nbytes > region(x.meta(), holder).numel() * size_of(x.dtype());
    flags[count * (group ? group.index_of(worker.rank()) : 0) + i] =
        static_cast<uint8_t>(is_part || x->link || users[&x.history()].size() > 1);
  }
  if (group) all_gather_bytes(worker, "ZeRO", group, std::as_writable_bytes(std::span(flags)));
  std::vector<bool> shared(count);
  for (size_t i = 0; i < flags.size(); ++i) shared[i % count] = shared[i % count] || flags[i] != 0;
  return shared;
}

}  // namespace plait::graph
