#pragma once

#include <memory>
#include <unordered_map>

#include "core/meta.h"
#include "core/view.h"

namespace plait::plan {

/// All of an operand but its address. A plan has few different ones, so operands share them.
struct OperandType {
  OperandType(const View& any, Meta meta)
      : view{nullptr, any.dtype, any.shape, any.strides},
        meta(std::move(meta)),
        extent(extent_of(view)) {}

  View at(std::byte* data) const { return {data, view.dtype, view.shape, view.strides}; }

  View view;
  /// Of the tensor that the view is this rank's region of; in a copy, a part of that.
  Meta meta;
  std::pair<int64_t, int64_t> extent;
};

using OperandTypePtr = std::shared_ptr<const OperandType>;

/// Makes each different type once.
class OperandTypes {
 public:
  const OperandTypePtr& of(const View& view, const Meta& meta) {
    const Digest key = mix(meta.digest(), view.strides.digest(), view.numel());
    for (auto [known, end] = types_.equal_range(key); known != end; ++known) {
      const OperandType& type = *known->second;
      if (type.meta == meta && type.view.dtype == view.dtype && type.view.shape == view.shape &&
          type.view.strides == view.strides) {
        return known->second;
      }
    }
    return types_.emplace(key, std::make_shared<OperandType>(view, meta))->second;
  }

 private:
  std::unordered_multimap<Digest, OperandTypePtr> types_;
};

}  // namespace plait::plan
