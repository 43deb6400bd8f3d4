#pragma once

// What libplait_mpi.so offers. It alone is linked to MPI, so plait loads where there is none.

#include "transport/fabric.h"

namespace plait {

/// The processes that mpirun or srun started, on a communicator of plait's own.
class MpiWorld {
 public:
  virtual ~MpiWorld() = default;

  /// Whether MPI has been initialised in this process, by anyone.
  virtual bool is_running() const = 0;
  /// Waits for all processes to call it. Returns why it failed, or null. A second call does
  /// nothing.
  virtual const char* start() = 0;
  virtual int process() const = 0;
  virtual int size() const = 0;

  /// The two ends of a link name each other's process, and one tag.
  virtual std::shared_ptr<Sender> sender(int process, int tag) = 0;
  virtual std::shared_ptr<Receiver> receiver(int process, int tag) = 0;
};

/// It lasts as long as the process.
extern "C" MpiWorld* plait_mpi_world_v1();

}  // namespace plait
