#include "control/env/job.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>

#include "control/env/external_launchers.h"
#include "core/error.h"

namespace plait {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Variables = std::map<std::string, std::string>;

JobConfig config_with(const Variables& variables) {
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  JobConfig config = JobConfig::from_environment();
  clearenv();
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

const Variables kSrun{{"SLURM_PROCID", "5"},  {"SLURM_STEP_NUM_TASKS", "8"},
                      {"SLURM_LOCALID", "1"}, {"SLURM_STEP_NUM_NODES", "2"},
                      {"SLURM_JOB_ID", "77"}, {"SLURM_STEP_NODELIST", "n[007-008]"}};

JobConfig under_srun(Variables variables) {
  variables.insert(kSrun.begin(), kSrun.end());
  return config_with(variables);
}

TEST(JobConfig, TakesItsPlaceFromSrun) {
  const JobConfig config = under_srun({{"WORLD_SIZE", "8"}});
  EXPECT_EQ(std::tie(config.rank, config.world_size, config.local_rank, config.node_count),
            std::tuple(5, 8, 1, 2));
  EXPECT_EQ(config.master_address, "n007");
  EXPECT_NE(config.master_port, under_srun({{"SLURM_STEP_ID", "1"}}).master_port);
  EXPECT_EQ(under_srun({{"MASTER_PORT", "1234"}}).master_port, 1234);
  EXPECT_EQ(under_srun({{"WORLD_SIZE", "1"}}).world_size, 1);
  EXPECT_EQ(under_srun({{"SLURM_PTY_PORT", "4321"}}).world_size, 8);
}

TEST(JobConfig, FollowsTheInnermostExternalLauncher) {
  const JobConfig mpirun = under_srun({{"OMPI_COMM_WORLD_RANK", "2"},
                                       {"OMPI_COMM_WORLD_SIZE", "3"},
                                       {"OMPI_COMM_WORLD_LOCAL_RANK", "2"},
                                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
                                       {"MASTER_ADDR", "n007"}});
  EXPECT_EQ(std::tie(mpirun.rank, mpirun.node_count, mpirun.master_address),
            std::tuple(2, 1, "127.0.0.1"));
  const JobConfig torchrun = under_srun({{"TORCHELASTIC_RUN_ID", "none"},
                                         {"RANK", "9"},
                                         {"WORLD_SIZE", "16"},
                                         {"LOCAL_RANK", "1"},
                                         {"GROUP_WORLD_SIZE", "8"},
                                         {"MASTER_ADDR", "n007"},
                                         {"MASTER_PORT", "29500"}});
  EXPECT_EQ(std::tie(torchrun.rank, torchrun.node_count), std::tuple(9, 8));
  EXPECT_THAT(torchrun.master_port, testing::AllOf(testing::Ge(20000), testing::Lt(29000)));
}

TEST(Slurm, TheFirstNodeKeepsItsZeros) {
  EXPECT_EQ(first_node_in("n[001,007-015],m2"), "n001");
  EXPECT_EQ(first_node_in("gpu-a,gpu-b[1-2]"), "gpu-a");
  EXPECT_EQ(first_node_in("rack[2-3]-n[09-10].example"), "rack2-n09.example");
}

}  // namespace
}  // namespace plait
