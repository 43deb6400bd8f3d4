#include "kernels/cuda/scratch.h"

#include "kernels/table.h"

namespace plait::kernels::cuda {

StandIn::StandIn(Stream& stream, const View& view, DType dtype)
    : stream_(stream),
      original_(view),
      copy_(stream,
            view.dtype == dtype && view.is_contiguous() ? 0 : view.numel() * size_of(dtype)),
      dense_(View::dense(copy_.data() != nullptr ? copy_.data() : view.data, dtype, view.shape)) {}

void StandIn::read() const {
  if (copy_.data() != nullptr) cuda::copy(stream_, original_, dense_);
}

void StandIn::write() const {
  if (copy_.data() != nullptr) cuda::copy(stream_, dense_, original_);
}

}  // namespace plait::kernels::cuda
