#pragma once

#include <functional>
#include <string>

#include "worker/tensor/tensor.h"

namespace plait {

/// A function on local regions, made into an op on global tensors by a rule.
class CustomOp {
 public:
  using Body = std::function<std::vector<Tensor>(const std::vector<Tensor>& regions)>;

  /// `name` lives as long as the process. A ValueError if `rule` is no rule.
  CustomOp(const char* name, std::string rule);

  /// Boxes the inputs as the rule allows, and runs `body` on this rank's regions; it may not box.
  /// Autograd follows the ops inside.
  std::vector<Tensor> operator()(const Body& body, const std::vector<Tensor>& inputs) const;

 private:
  const char* name_;
  std::string rule_;
};

}  // namespace plait
