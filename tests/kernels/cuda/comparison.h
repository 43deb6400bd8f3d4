#pragma once

#include <string>

#include "kernels/support.h"

namespace plait::kernels {

/// One run of some kernel calls. Its arrays start with the same values on every device.
class Trial {
 public:
  Trial(Stream& stream, DType dtype, std::vector<Values>& starts)
      : stream(stream), dtype(dtype), starts_(starts) {}

  View random(DType type, const Dims& shape, Order order = Order::kDense, double low = -2,
              double high = 2);
  View random(const Dims& shape, Order order = Order::kDense, double low = -2, double high = 2) {
    return random(dtype, shape, order, low, high);
  }
  /// Whole numbers, whose sums are exact in any order.
  View whole(const Dims& shape, Order order = Order::kDense, double low = -2, double high = 3);
  View result(DType type, const Dims& shape, Order order = Order::kDense);
  View result(const Dims& shape, Order order = Order::kDense) {
    return result(dtype, shape, order);
  }

  Stream& stream;
  const DType dtype;
  std::vector<Array> arrays;

 private:
  template <class Make>
  View start(DType type, const Dims& shape, Order order, const Make& make);

  std::vector<Values>& starts_;
  size_t started_ = 0;
};

/// Calls of some kernels, which must leave the same arrays on a GPU as on the CPU.
struct Comparison {
  enum Takes { kAny, kNumbers, kFloating };

  std::string name;
  /// The entries of the table that it covers, each with a space after it.
  std::string_view kernels;
  Takes takes;
  std::function<void(Trial&)> run;
  /// As `near` takes them. In 16 bits, two results may also be rounded apart.
  double ulps = 0, floor = 0;
};

std::vector<Comparison> comparisons();

}  // namespace plait::kernels
