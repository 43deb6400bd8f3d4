#include "worker/dry_run/view_chain.h"

#include <bit>

#include "core/error.h"
#include "core/region.h"
#include "core/release.h"

namespace plait {
namespace {

/// Views keep track of offsets only if they have an address.
constexpr uintptr_t kOrigin = uintptr_t{1} << 60;

View after_step(const ViewChain* view_chain, const View& source, int rank) {
  const Region held = region(view_chain->to, rank);
  if (view_chain->op == nullptr) {
    Dims start = region(view_chain->from, rank).offset;
    for (int axis = 0; axis < start.size(); ++axis) start[axis] = held.offset[axis] - start[axis];
    return source.block(start, held.size);
  }
  const std::optional<View> view = view_chain->op->view(source, view_chain->attrs, held.size);
  if (!view) {
    fail(
        "a dry run cannot follow the {} that gives a {}: rank {} would have to copy where rank 0 "
        "does not. Call contiguous() before it",
        view_chain->op->name, view_chain->to, rank);
  }
  return *view;
}

View view_on(const ViewChain* last, const Meta& meta, int rank) {
  std::vector<const ViewChain*> steps;
  const ViewChain* step = last;
  for (; step != nullptr && is_held(step->to, rank); step = step->earlier.get()) {
    steps.push_back(step);
  }
  const Meta& first = steps.empty() ? meta : steps.back()->from;
  View view = View::dense(std::bit_cast<void*>(kOrigin), first.stored_dtype(),
                          region(step != nullptr ? step->to : first, rank).size);
  for (; !steps.empty(); steps.pop_back()) view = after_step(steps.back(), view, rank);
  return view;
}

}  // namespace

ViewChain::~ViewChain() { release_iteratively(std::move(earlier)); }

ViewChainPtr viewed(const Tensor& base, const Op& op, const Attrs& attrs, const Meta& result) {
  const ViewChainPtr& earlier = base->view_chain;
  if (!result.is_global() && !earlier) return nullptr;
  return std::make_shared<const ViewChain>(
      ViewChain{earlier, base.meta(), result, &op, attrs, earlier && earlier->takes_block});
}

ViewChainPtr block_of(const Tensor& source, const Meta& result) {
  const ViewChainPtr& earlier = source->view_chain;
  const bool takes_block = result != source.meta() || (earlier && earlier->takes_block);
  return std::make_shared<const ViewChain>(
      ViewChain{earlier, source.meta(), result, nullptr, {}, takes_block});
}

Location locate(const ViewChainPtr& view_chain, const Meta& meta, int rank) {
  Location location{view_on(view_chain.get(), meta, rank)};
  const auto address = std::bit_cast<uintptr_t>(std::exchange(location.view.data, nullptr));
  if (location.view.numel() > 0) location.offset = static_cast<int64_t>(address - kOrigin);
  return location;
}

int64_t storage_bytes(const Tensor& tensor, int rank) {
  const Meta* dense = &tensor.meta();
  for (const ViewChain* step = tensor->view_chain.get(); step != nullptr;
       step = step->earlier.get()) {
    dense = &step->from;
  }
  return region(*dense, rank).numel() * size_of(dense->stored_dtype());
}

}  // namespace plait
