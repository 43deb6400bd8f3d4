// Runs the transport and boxing suites on streams of GPUs, and so through NCCL's double.

#include <gtest/gtest.h>

#include <cstdlib>

#include "cuda/doubles/nccl_double.h"
#include "cuda/doubles/runtime.h"
#include "support/streams.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  setenv("PLAIT_DOUBLE_GPUS", "16", 1);
  plait::suites_use_gpus = true;
  plait::doubles::let_nccl_use_host_memory();
  const int status = RUN_ALL_TESTS();
  return status != 0 || plait_double_count("broken rule") > 0 ||
         plait_double_count("ncclSend") == 0;
}
