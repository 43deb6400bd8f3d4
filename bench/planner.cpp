// Prints, as JSON, the milliseconds that the planner takes for one rank's part of a move among
// 1,024 ranks: the median over some ranks, for each kind of move.

#include <chrono>
#include <numeric>

#include "boxing/route.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr int kRanks = 1024;

Placement mesh_of(const Dims& mesh, bool reversed = false) {
  std::vector<int> ranks(kRanks);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (reversed) std::ranges::reverse(ranks);
  return {DeviceType::kCpu, ranks, mesh};
}

double median_ms(const Layout& from, const Layout& to, const boxing::Machines& machines = {},
                 const Dims& shape = {50257, 12288}) {
  const Meta source(shape, DType::kFloat32, from);
  std::vector<double> times;
  for (int rank = 0; rank < kRanks; rank += 33) {
    const auto start = std::chrono::steady_clock::now();
    const boxing::Route route = boxing::route(source, to, rank, machines);
    const std::chrono::duration<double, std::milli> taken =
        std::chrono::steady_clock::now() - start;
    PLAIT_ASSERT(route.communicates());
    times.push_back(taken.count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace
}  // namespace plait

int main() {
  using namespace plait;
  const Sbp rows = Sbp::split(0), columns = Sbp::split(1);
  const Sbp whole = Sbp::broadcast(), parts = Sbp::partial_sum();
  const Placement line = mesh_of({kRanks}), grid = mesh_of({32, 32});
  const Placement cube = mesh_of({8, 16, 8}, true);
  const boxing::Machines of_eight = [](int rank) { return rank / 8; };
  fmt::print(R"({{"all-reduce": {}, "all-to-all": {}, "nested splits": {}, "to another mesh": {}, )"
             R"("all-reduce by level": {}, "small all-reduce by level": {}}})"
             "\n",
             median_ms(Layout(line, {parts}), Layout(line, {whole})),
             median_ms(Layout(line, {rows}), Layout(line, {columns})),
             median_ms(Layout(grid, {rows, rows}), Layout(grid, {columns, rows})),
             median_ms(Layout(grid, {parts, rows}), Layout(cube, {whole, columns, rows})),
             median_ms(Layout(line, {parts}), Layout(line, {whole}), of_eight),
             median_ms(Layout(line, {parts}), Layout(line, {whole}), of_eight, {12288}));
}
