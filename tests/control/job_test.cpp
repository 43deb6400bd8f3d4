#include "control/job.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>

#include "core/error.h"

namespace plait {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Variables = std::map<std::string, std::string>;

JobConfig config_with(const Variables& variables) {
  const auto clear = [] {
    for (const char* name : {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
                             "PLAIT_TRANSPORT", "PLAIT_DEBUG", "PLAIT_TIMEOUT_SECONDS",
                             "PLAIT_HEARTBEAT_SECONDS", kOwnerVariable, kLauncherVariable}) {
      unsetenv(name);
    }
  };
  clear();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  JobConfig config = JobConfig::from_environment();
  clear();
  return config;
}

TEST(JobConfig, IsOneRankWhenNothingIsSet) {
  const JobConfig config = config_with({});
  EXPECT_EQ(config.rank, 0);
  EXPECT_EQ(config.world_size, 1);
  EXPECT_EQ(config.timeout_seconds, 7200);
  EXPECT_EQ(config.heartbeat_seconds, 20);
  EXPECT_FALSE(config.launched || config.debug || config.is_child);
}

TEST(JobConfig, ReadsEveryVariable) {
  const JobConfig config = config_with({{"RANK", "3"},
                                        {"LOCAL_RANK", "1"},
                                        {"WORLD_SIZE", "4"},
                                        {"MASTER_ADDR", "localhost"},
                                        {"MASTER_PORT", "1234"},
                                        {"PLAIT_TRANSPORT", "tcp"},
                                        {"PLAIT_DEBUG", "True"},
                                        {"PLAIT_TIMEOUT_SECONDS", "9"},
                                        {"PLAIT_HEARTBEAT_SECONDS", "2.5"}});
  EXPECT_EQ(config.rank, 3);
  EXPECT_EQ(config.local_rank, 1);
  EXPECT_EQ(config.world_size, 4);
  EXPECT_EQ(config.master_address, "localhost");
  EXPECT_EQ(config.master_port, 1234);
  EXPECT_EQ(config.transport, TransportKind::kTcp);
  EXPECT_EQ(config.timeout_seconds, 9);
  EXPECT_EQ(config.heartbeat_seconds, 2.5);
  EXPECT_TRUE(config.debug);
}

TEST(JobConfig, NamesTheVariableThatIsWrong) {
  const std::vector<std::pair<Variables, std::string>> cases{
      {{{"WORLD_SIZE", "two"}}, "WORLD_SIZE is \"two\""},
      {{{"WORLD_SIZE", "0"}}, "WORLD_SIZE is \"0\""},
      {{{"WORLD_SIZE", "2"}}, "RANK is not set"},
      {{{"WORLD_SIZE", "2"}, {"RANK", "2"}}, "must be an integer from 0 to 1"},
      {{{"WORLD_SIZE", "2"}, {"RANK", "1"}, {"MASTER_PORT", "70000"}}, "MASTER_PORT"},
      {{{"PLAIT_TRANSPORT", "pigeon"}}, "auto, shm, tcp or mpi"},
      {{{"PLAIT_TIMEOUT_SECONDS", "nan"}}, "PLAIT_TIMEOUT_SECONDS"},
      {{{"PLAIT_HEARTBEAT_SECONDS", "5s"}}, "PLAIT_HEARTBEAT_SECONDS"},
      {{{"PLAIT_DEBUG", "maybe"}}, "must be 1 or 0"}};
  for (const auto& one : cases) {
    EXPECT_THAT([&] { config_with(one.first); }, ThrowsMessage<ValueError>(HasSubstr(one.second)));
  }
}

TEST(JobConfig, KnowsAChildOfARankFromARankOfAnotherJob) {
  Variables variables{{"WORLD_SIZE", "2"}, {"RANK", "1"}, {"MASTER_PORT", "1234"}};
  const std::string own = config_with(variables).ownership();
  variables[kOwnerVariable] = own;
  EXPECT_FALSE(config_with(variables).is_child);
  variables[kOwnerVariable] = own + "0";  // Another process id.
  EXPECT_TRUE(config_with(variables).is_child);
  variables["MASTER_PORT"] = "1235";
  EXPECT_FALSE(config_with(variables).is_child);
}

}  // namespace
}  // namespace plait
