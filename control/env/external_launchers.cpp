#include "control/env/external_launchers.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "control/env/job.h"
#include "control/env/slurm.h"
#include "control/env/variables.h"
#include "control/system.h"
#include "core/digest.h"

namespace plait {
namespace {

std::string words_in(const char* name) { return variable(name).value_or(""); }

std::optional<RankAssignment> read_rank_assignment(const char* rank, const char* world,
                                                   const char* local_rank) {
  if (!variable(rank) || !variable(world) || !variable(local_rank)) return std::nullopt;
  RankAssignment rank_assignment{.world_size = number_in(world, 1, 1, kMaxWorldSize)};
  rank_assignment.rank = number_in(rank, 0, 0, rank_assignment.world_size - 1);
  rank_assignment.local_rank = number_in(local_rank, 0, 0, rank_assignment.world_size - 1);
  return rank_assignment;
}

void take_local_size(const char* name, RankAssignment& rank_assignment) {
  const int local_size = number_in(name, 0, 0, kMaxWorldSize);
  if (local_size == rank_assignment.world_size) rank_assignment.node_count = 1;
  if (local_size == 0) return;
  rank_assignment.core_share =
      std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / local_size);
}

/// The word after `flag` in the command of the nearest ancestor that has it.
std::string argument_of_ancestor(const std::string& flag) {
  for (const ProcessInfo& process : ancestry()) {
    const Lines words = process.command();
    const auto found = std::ranges::find(words, flag);
    if (process.pid != getpid() && words.end() - found > 1) return found[1];
  }
  return "";
}

/// In a Slurm allocation mpirun starts with its first node, wherever mpirun itself is.
std::string first_allocated_node_or(const std::string& other) {
  const std::optional<std::string> nodes = variable("SLURM_JOB_NODELIST");
  return nodes ? first_node_in(*nodes) : other;
}

std::optional<RankAssignment> from_torchrun() {
  if (!variable("TORCHELASTIC_RUN_ID")) return std::nullopt;
  std::optional<RankAssignment> rank_assignment =
      read_rank_assignment("RANK", "WORLD_SIZE", "LOCAL_RANK");
  if (!rank_assignment) return std::nullopt;
  take_local_size("LOCAL_WORLD_SIZE", *rank_assignment);
  rank_assignment->node_count =
      number_in("GROUP_WORLD_SIZE", rank_assignment->node_count, 1, rank_assignment->world_size);
  rank_assignment->node_name = words_in("GROUP_RANK");
  rank_assignment->job_name =
      text("torchrun {} {}", words_in("TORCHELASTIC_RUN_ID"), words_in("MASTER_PORT"));
  // Each machine's agent counts restarts for itself, and they need not agree.
  if (rank_assignment->node_count == 1)
    rank_assignment->job_name += " " + words_in("TORCHELASTIC_RESTART_COUNT");
  rank_assignment->holds_master_port = true;
  return rank_assignment;
}

std::optional<RankAssignment> from_open_mpi() {
  std::optional<RankAssignment> rank_assignment = read_rank_assignment(
      "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK");
  if (!rank_assignment) return std::nullopt;
  take_local_size("OMPI_COMM_WORLD_LOCAL_SIZE", *rank_assignment);
  // Before version 5, it is "1234.0;tcp://10.0.0.1,10.0.1.1:5678", the addresses of mpirun.
  const std::string uri = words_in("OMPI_MCA_orte_hnp_uri");
  rank_assignment->job_name = trimmed(text("mpirun {} {}", words_in("PMIX_NAMESPACE"), uri));
  constexpr std::string_view kScheme = "tcp://";
  std::string addresses;
  for (const std::string& part : split(uri, ';')) {
    if (!part.starts_with(kScheme)) continue;
    addresses = part.substr(kScheme.size(), part.rfind(':') - kScheme.size());
  }
  rank_assignment->master_address = first_allocated_node_or(addresses);
  return rank_assignment;
}

std::optional<RankAssignment> from_mpich() {
  std::optional<RankAssignment> rank_assignment =
      read_rank_assignment("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID");
  if (!rank_assignment) return std::nullopt;
  take_local_size("MPI_LOCALNRANKS", *rank_assignment);
  // No variable names the job or mpirun's machine, but the command of its proxy does.
  const std::string mpirun = argument_of_ancestor("--control-port");
  if (!mpirun.empty()) rank_assignment->job_name = "mpirun " + mpirun;
  rank_assignment->node_name = argument_of_ancestor("--proxy-id");
  rank_assignment->master_address = first_allocated_node_or(mpirun.substr(0, mpirun.rfind(':')));
  return rank_assignment;
}

std::optional<RankAssignment> from_srun() {
  if (!variable("SLURM_STEP_NUM_TASKS") || !runs_on_every_task()) return std::nullopt;
  std::optional<RankAssignment> rank_assignment =
      read_rank_assignment("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID");
  if (!rank_assignment) return std::nullopt;
  rank_assignment->node_count = number_in("SLURM_STEP_NUM_NODES", 0, 1, kMaxWorldSize);
  if (const int64_t cores = number_in("SLURM_CPUS_ON_NODE", 0, 0, kMaxWorldSize)) {
    rank_assignment->core_share = std::clamp<int64_t>(
        cores * rank_assignment->node_count / rank_assignment->world_size, 1, cores);
  }
  rank_assignment->node_name = words_in("SLURM_NODEID");
  rank_assignment->job_name =
      trimmed(text("srun {}.{} {}", words_in("SLURM_JOB_ID"), words_in("SLURM_STEP_ID"),
                   words_in("SLURM_RESTART_COUNT")));
  rank_assignment->master_address = first_node_in(words_in("SLURM_STEP_NODELIST"));
  return rank_assignment;
}

struct ExternalLauncher {
  /// It always sets the first. Together they tell one of its runs from another.
  Lines variables;
  std::optional<RankAssignment> (*rank_assignment)() = nullptr;

  bool is_present() const { return variable(variables[0].c_str()).has_value(); }
};

/// In the order in which they usually nest, from the inside: srun starts mpirun's daemons, and
/// either may start torchrun or `plait launch`.
const std::vector<ExternalLauncher>& external_launchers() {
  static const auto* const all = new std::vector<ExternalLauncher>{
      {{kLauncherVariable}},
      {{"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}, from_torchrun},
      {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_orte_hnp_uri"}, from_open_mpi},
      {{"MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE"}, from_mpich},
      {{"SLURM_PROCID", "SLURM_JOB_ID", "SLURM_TASK_PID"}, from_srun}};
  return *all;
}

/// Tells which variables were set last, by how many of this process's ancestors began with them.
class Inheritance {
 public:
  Inheritance() {
    const std::optional<ProcessInfo> task = slurm_task();
    for (const ProcessInfo& process : ancestry()) {
      environments_.push_back(process.first_environment());
      if (task && task->pid == process.pid) task_age_ = environments_.size();
    }
  }

  /// Zero if this process set them itself.
  size_t age_of(const Lines& names) const {
    const auto lacks = [&](const Lines& entries) { return !has_our_values(entries, names); };
    return std::ranges::find_if(environments_, lacks) - environments_.begin();
  }

  /// Whether the variables are left over from before `external_launcher`. Slurm's daemon does not
  /// descend from the caller of srun or sbatch, so all that a task began with counts as such.
  bool precede(const Lines& names, const ExternalLauncher& external_launcher) const {
    const size_t own_age = age_of(external_launcher.variables), age = age_of(names);
    if (own_age == 0) return false;
    return age > own_age ||
           (age == own_age && age == task_age_ && external_launcher.rank_assignment == from_srun);
  }

 private:
  std::vector<Lines> environments_;
  size_t task_age_ = 0;
};

const ExternalLauncher* innermost_external_launcher() {
  const ExternalLauncher* innermost = nullptr;
  std::optional<Inheritance> inheritance;
  for (const ExternalLauncher& external_launcher : external_launchers()) {
    if (!external_launcher.is_present()) continue;
    if (innermost != nullptr && !inheritance) inheritance.emplace();
    if (innermost == nullptr || inheritance->precede(innermost->variables, external_launcher)) {
      innermost = &external_launcher;
    }
  }
  return innermost;
}

}  // namespace

Lines forget_outer_job() {
  const ExternalLauncher* external_launcher = innermost_external_launcher();
  if (external_launcher == nullptr || external_launcher->rank_assignment == nullptr) return {};
  std::optional<Inheritance> inheritance;
  Lines forgotten;
  const auto forget_if_older = [&](const Lines& names) {
    if (!variable(names[0].c_str())) return;
    if (!inheritance) inheritance.emplace();
    if (!inheritance->precede(names, *external_launcher)) return;
    for (const std::string& name : names) unsetenv(forgotten.emplace_back(name).c_str());
  };
  forget_if_older({kLauncherVariable, kNodeSizesVariable, kAttemptVariable, "PLAIT_RESTART_COUNT"});
  forget_if_older({kOwnerVariable});
  forget_if_older({"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"});
  // Without one of those it was the user who set the rest, for this job.
  if (forgotten.empty()) return {};
  forget_if_older({"WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  forget_if_older({"MASTER_PORT", "MASTER_ADDR"});
  return forgotten;
}

std::optional<RankAssignment> find_rank_assignment() {
  const auto allows = [](const char* name, int value) {
    return variable(name).value_or(std::to_string(value)) == std::to_string(value);
  };
  const ExternalLauncher* external_launcher = innermost_external_launcher();
  if (external_launcher == nullptr || external_launcher->rank_assignment == nullptr)
    return std::nullopt;
  std::optional<RankAssignment> rank_assignment = external_launcher->rank_assignment();
  if (!rank_assignment || !allows("RANK", rank_assignment->rank) ||
      !allows("WORLD_SIZE", rank_assignment->world_size)) {
    return std::nullopt;
  }
  return rank_assignment;
}

int share_of_cores() {
  const int share = find_rank_assignment().value_or(RankAssignment{}).core_share;
  return share > 0 ? std::min(share, usable_cores()) : usable_cores();
}

std::string first_node_in(const std::string& node_list) {
  std::string name;
  bool in_brackets = false, has_number = false;
  for (const char letter : node_list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      has_number = false;
    } else if (!in_brackets && letter == ',') {
      break;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      has_number = true;
    } else if (!has_number) {
      name += letter;
    }
  }
  return name;
}

int port_for(const std::string& job_name) {
  // Below the ports that Linux hands out, and those that torchrun takes by default.
  constexpr int kFirstPort = 20000, kPorts = 9000;
  return kFirstPort + static_cast<int>(digest_of(job_name) % kPorts);
}

bool is_on_kubernetes() { return variable("KUBERNETES_SERVICE_HOST").has_value(); }

}  // namespace plait
