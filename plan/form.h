#pragma once

#include <memory>
#include <unordered_map>

#include "core/meta.h"
#include "core/view.h"

namespace plait::plan {

/// All of an operand but its address. A plan has few different ones, so operands share them.
struct Form {
  Form(const View& any, Meta meta)
      : view{nullptr, any.dtype, any.shape, any.strides},
        meta(std::move(meta)),
        extent(extent_of(view)) {}

  View at(std::byte* data) const { return {data, view.dtype, view.shape, view.strides}; }

  View view;
  /// Of the tensor that the view is this rank's region of; in a copy, a part of that.
  Meta meta;
  std::pair<int64_t, int64_t> extent;
};

using FormPtr = std::shared_ptr<const Form>;

/// Makes each different form once.
class Forms {
 public:
  const FormPtr& of(const View& view, const Meta& meta) {
    const Digest key = mix(meta.digest(), view.strides.digest(), view.numel());
    for (auto [known, end] = forms_.equal_range(key); known != end; ++known) {
      const Form& form = *known->second;
      if (form.meta == meta && form.view.dtype == view.dtype && form.view.shape == view.shape &&
          form.view.strides == view.strides) {
        return known->second;
      }
    }
    return forms_.emplace(key, std::make_shared<Form>(view, meta))->second;
  }

 private:
  std::unordered_multimap<Digest, FormPtr> forms_;
};

}  // namespace plait::plan
