#pragma once

// The programs of others that start ranks: torchrun, Open MPI's and MPICH's mpirun, and srun.

#include <optional>
#include <string>
#include <vector>

namespace plait {

/// The rank and the job that such a program has given this process.
struct RankAssignment {
  int rank = 0, world_size = 1, local_rank = 0;
  int node_count = 0;  ///< Zero if it does not say.
  int core_share = 0;  ///< The most cores that fall to this rank, or zero.
  std::string node_name, job_name;
  std::string master_address;  ///< Where rank 0 is likely to be, if anything shows that.
  bool holds_master_port = false;
};

/// A rank may run srun, sbatch, mpirun or torchrun, whose processes then inherit its place in its
/// job. This unsets those variables, and gives their names.
std::vector<std::string> forget_outer_job();

/// That of the innermost one, unless RANK or WORLD_SIZE say otherwise.
std::optional<RankAssignment> find_rank_assignment();

/// The usable cores that fall to this rank. `plait launch` sets OMP_NUM_THREADS instead.
int share_of_cores();

/// "n007" for Slurm's "n[007-015,020],m2".
std::string first_node_in(const std::string& node_list);

/// For a job on several machines that was given no port.
int port_for(const std::string& job_name);

bool is_on_kubernetes();

}  // namespace plait
