// Makes a global tensor, moves it between layouts, and checks that all ranks agree on it.
//
//   plait launch -n 2 --no_python ./boxing

#include <plait/plait.h>

#include <iostream>
#include <numeric>

using namespace plait;

int main() {
  return run_rank([](Worker& worker) {
    const auto show = [&](const char* name, const Tensor& tensor) {
      check_meta_consistency(tensor);
      std::cout << text("rank {}: {} is {}, and holds {} here\n", worker.rank(), name,
                        tensor.meta(), to_local(tensor).shape());
    };
    const Layout by_rows(worker.world(), {Sbp::split(0)});
    const Layout by_columns(worker.world(), {Sbp::split(1)});

    std::vector<float> values(24);
    std::iota(values.begin(), values.end(), 0.0F);
    const Tensor x = from_whole(from_vector(worker, values, {4, 6}), by_rows);
    show("x", x);

    const Tensor y = to_global(x, by_columns);
    show("y", y);

    // Each rank multiplies its own columns, so the product is a partial sum.
    const Tensor product = ops::matmul(y, ops::transpose(y, 0, 1));
    show("the product", product);

    const std::vector<float> whole = to_vector<float>(product);
    if (worker.rank() == 0) {
      std::cout << text("its first row: {} {} {} {}\n", whole[0], whole[1], whole[2], whole[3]);
    }
  });
}
