#pragma once

// Slurm passes its variables on to every later srun and sbatch, so they do not show by themselves
// that a process is one of several tasks.

#include "control/env/ancestry.h"

namespace plait {

/// The process that Slurm started and that this one comes from, if it can be seen.
std::optional<ProcessInfo> slurm_task();

/// Whether the other tasks of the step that the variables describe run this program too. They do
/// not if this is a batch script, or a command that was typed into the shell of `srun --pty`.
bool runs_on_every_task();

}  // namespace plait
