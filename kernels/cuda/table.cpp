#include "kernels/table.h"

namespace plait::kernels {

const Table& cuda::table() {
#define PLAIT_CUDA_ENTRY(name) cuda::name,
  static constexpr Table kTable{PLAIT_KERNELS(PLAIT_CUDA_ENTRY)};
  return kTable;
}

}  // namespace plait::kernels
