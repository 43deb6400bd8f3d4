#include "control/system.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

namespace plait {
namespace {

TEST(System, ARankThatIsBoundToOneCoreKnowsThoseOfItsJob) {
  const int unbound = usable_cores();
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_cores(), 1);
    EXPECT_GE(cores_of_job(), unbound);
  }).join();
}

}  // namespace
}  // namespace plait
