#include "core/meta.h"

#include "core/error.h"

namespace plait {

Meta::Meta(const Dims& shape, DType dtype, Layout layout) {
  int64_t span = size_of(dtype);
  for (int64_t size : shape) {
    if (size < 0) fail("Trying to create tensor with negative dimension {}: {}", size, shape);
    if (__builtin_mul_overflow(span, std::max<int64_t>(size, 1), &span)) {
      fail("a {} tensor of shape {} is too large: its size in bytes overflows", dtype, shape);
    }
  }
  for (Sbp sbp : layout.sbp()) {
    if (sbp.is_split() && sbp.axis() >= shape.size()) {
      fail(
          "Split axis out of range: a tensor of shape {} has no axis {} for {}; split an axis "
          "that it has, or use broadcast",
          shape, sbp.axis(), sbp);
    }
  }
  const Digest digest = mix(shape.digest(), static_cast<int>(dtype), layout.digest());
  data_ = std::make_shared<const Data>(Data{shape, dtype, false, std::move(layout), digest});
}

Meta Meta::stored() const {
  return has_float32_parts() ? Meta(shape(), DType::kFloat32, layout()) : *this;
}

Meta Meta::with(Layout layout) const {
  const Meta moved(shape(), dtype(), std::move(layout));
  return has_float32_parts() ? moved.with_float32_parts() : moved;
}

Meta Meta::with_float32_parts() const {
  if (has_float32_parts() || !is_16_bit_float(dtype()) || !layout().has_partial()) return *this;
  // This refuses a size that overflows.
  Meta wide(shape(), DType::kFloat32, layout());
  wide.data_ = std::make_shared<const Data>(
      Data{shape(), dtype(), true, layout(), mix(digest(), wide.digest())});
  return wide;
}

std::string Meta::str() const {
  return text("{} {} {}{}", dtype(), shape(), layout(),
              has_float32_parts() ? ", with float32 parts" : "");
}

}  // namespace plait
