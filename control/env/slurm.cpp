#include "control/env/slurm.h"

#include <unistd.h>

#include <algorithm>

#include "control/env/variables.h"

namespace plait {
namespace {

/// The number at the start of a variable such as "4(x2),3", or zero.
int leading_number(const char* name) {
  const std::string words = variable(name).value_or("");
  int number = 0;
  std::from_chars(words.data(), words.data() + words.size(), number);
  return number;
}

/// "batch", "interactive" or a number, from the title "slurmstepd: [12.batch]" of the nearest such
/// ancestor. Many clusters hide root's processes, and a container may too.
std::optional<std::string> step_of_daemon() {
  for (const ProcessInfo& process : ancestry()) {
    const std::string title = join(process.command(), " ");
    if (!title.starts_with("slurmstepd: [")) continue;
    const size_t first = title.find('.') + 1;
    return title.substr(first, title.find(']') - first);
  }
  return std::nullopt;
}

/// sbatch describes its script as task 0 on node 0, and leaves the variables of a step as they
/// were.
bool contradicts_its_step() {
  if (variable("SLURM_GTIDS") != "0" || variable("SLURM_NODEID") != "0") return false;
  // The counts of a heterogeneous job are partly those of one component.
  if (variable("SLURM_HET_SIZE")) return false;
  const int job_nodes = leading_number("SLURM_JOB_NUM_NODES");
  return leading_number("SLURM_STEP_TASKS_PER_NODE") > 1 ||
         (job_nodes > 0 && leading_number("SLURM_STEP_NUM_NODES") > job_nodes);
}

bool is_outside_steps(const std::optional<ProcessInfo>& task) {
  if (const std::optional<std::string> step = step_of_daemon()) {
    return step == "batch" || step == "interactive" || step == "extern";
  }
  const auto is_script = [](const std::string& word) { return word.ends_with("/slurm_script"); };
  return (task && std::ranges::any_of(task->command(), is_script)) || contradicts_its_step();
}

/// A shell or a Python that was given no script, and so reads its commands from the terminal.
bool is_prompt(const Lines& command) {
  if (command.empty()) return false;
  const std::string name = command[0].substr(command[0].rfind('/') + 1);
  return (name.ends_with("sh") || name.starts_with("python")) &&
         std::all_of(command.begin() + 1, command.end(),
                     [](const std::string& word) { return word.starts_with('-'); });
}

/// `srun --pty` gives task 0 alone a terminal and a session. The other tasks' shells find no input,
/// and exit. An interactive shell starts each command in a process group of its own.
bool was_typed(const std::optional<ProcessInfo>& task) {
  if (!variable("SLURM_PTY_PORT") || variable("SLURM_PROCID") != "0") return false;
  if (task) return task->has_terminal && (getpgrp() != task->pid || is_prompt(task->command()));
  return ProcessInfo::of(getpid()).value_or(ProcessInfo{}).has_terminal && getpgrp() != getsid(0);
}

}  // namespace

std::optional<ProcessInfo> slurm_task() {
  const std::optional<ProcessInfo> task = ProcessInfo::of(leading_number("SLURM_TASK_PID"));
  // In a container the number may be that of another process.
  if (!task || !has_our_values(task->first_environment(), {"SLURM_TASK_PID"})) return std::nullopt;
  return task;
}

bool runs_on_every_task() {
  const std::optional<ProcessInfo> task = slurm_task();
  return !is_outside_steps(task) && !was_typed(task);
}

}  // namespace plait
