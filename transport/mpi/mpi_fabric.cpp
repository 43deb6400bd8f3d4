#include "transport/mpi/mpi_fabric.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>

#include "control/log.h"
#include "core/error.h"
#include "transport/address.h"
#include "transport/mpi/mpi_world.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

constexpr const char* kPlugin = "libplait_mpi.so";

/// Beside this library, or else wherever the loader finds it.
std::string plugin_path() {
  Dl_info self{};
  if (dladdr(kPlugin, &self) == 0 || self.dli_fname == nullptr) return kPlugin;
  const std::string own = self.dli_fname;
  const std::string beside = own.substr(0, own.rfind('/') + 1) + kPlugin;
  return access(beside.c_str(), F_OK) == 0 ? beside : kPlugin;
}

MpiWorld& load_world() {
  // Open MPI's own plug-ins look for its symbols among the global ones.
  void* library = dlopen(plugin_path().c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = library != nullptr ? dlsym(library, "plait_mpi_world_v1") : nullptr;
  if (entry == nullptr) {
    fail(
        "PLAIT_TRANSPORT is mpi, but the plug-in cannot be loaded ({}); it is built only where "
        "MPI's headers are found, so install them or load the site's MPI module, and build plait "
        "again",
        dlerror());
  }
  return *reinterpret_cast<decltype(&plait_mpi_world_v1)>(entry)();
}

/// Without one of these, MPI would make each process a job of its own, or abort it.
bool has_process_manager() {
  const auto is_set = [](const char* name) { return std::getenv(name) != nullptr; };
  return std::ranges::any_of(
      std::array{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_ID", "SLURM_STEP_ID"},
      is_set);
}

MpiWorld& start_world(const JobConfig& config) {
  const auto refuse = [](const std::string& fact) {
    fail("PLAIT_TRANSPORT is mpi, but {}; start every rank with mpirun or srun, or unset it", fact);
  };
  MpiWorld& world = load_world();
  if (!world.is_running() && (config.launched || !has_process_manager())) {
    refuse("MPI did not start this rank");
  }
  if (const char* trouble = world.start()) fail("PLAIT_TRANSPORT is mpi, but {}", trouble);
  if (world.size() == 1) {
    refuse(text("MPI sees only this one of the {} ranks (srun may need --mpi=pmix)",
                config.world_size));
  }
  return world;
}

class MpiFabric final : public Fabric {
 public:
  explicit MpiFabric(JobClient& job_client)
      : job_client_(job_client), world_(start_world(job_client.config())) {
    static std::atomic<int> made = 0;
    own_ = {.name = "plait", .mpi_process = world_.process(), .mpi_serial = made++};
  }

  void open() override { job_client_.publish(own_.str()); }

  Sender* connect(int peer) override {
    const std::optional<Address> address = find(peer);
    if (!address) return nullptr;
    log_event(text("rank {} connects to rank {} by mpi", job_client_.config().rank, peer));
    return keep(world_.sender(address->mpi_process, tag_between(own_, *address)));
  }

  Receiver* accept(int peer) override {
    const std::optional<Address> address = find(peer);
    return address ? keep(world_.receiver(address->mpi_process, tag_between(*address, own_)))
                   : nullptr;
  }

  /// MPI has nothing to sleep on that could be interrupted, so the rank looks ever less often.
  void sleep(std::span<Link* const>, std::chrono::microseconds idle) override {
    std::this_thread::sleep_for(std::clamp(idle / 16, 10us, 2000us));
  }

 private:
  /// It tells apart the ranks that are threads of one process. MPI promises tags up to 32,767.
  static int tag_between(const Address& from, const Address& to) {
    constexpr int kSerials = 181;
    return from.mpi_serial % kSerials * kSerials + to.mpi_serial % kSerials;
  }

  std::optional<Address> find(int peer) {
    std::optional<Address> address = address_of(job_client_, peer);
    if (address && address->mpi_process < 0) {
      refuse_pair(job_client_.config().rank, own_, peer, *address);
    }
    return address;
  }

  template <class End>
  End* keep(const std::shared_ptr<End>& link) {
    links_.push_back(link);
    return link.get();
  }

  JobClient& job_client_;
  MpiWorld& world_;
  Address own_;
  std::vector<std::shared_ptr<Link>> links_;
};

}  // namespace

std::unique_ptr<Fabric> make_mpi_fabric(JobClient& job_client) {
  return std::make_unique<MpiFabric>(job_client);
}

}  // namespace plait
