#include "transport/ranks.h"

#include <dlfcn.h>

#include <cstring>
#include <future>

#include "transport/mpi/mpi_world.h"

namespace plait {
namespace {

bool is_under_mpirun() { return std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr; }

MpiWorld& mpi() {
  static MpiWorld* const world = [] {
    void* plugin = dlopen("libplait_mpi.so", RTLD_NOW | RTLD_GLOBAL);
    if (plugin == nullptr) fail("{}", dlerror());
    const auto entry = dlsym(plugin, "plait_mpi_world_v1");
    MpiWorld* loaded = reinterpret_cast<decltype(&plait_mpi_world_v1)>(entry)();
    if (const char* trouble = loaded->start()) fail("{}", trouble);
    return loaded;
  }();
  return *world;
}

/// All processes count them alike.
int jobs_begun = 0;

/// Short texts between two processes, on a tag that no rank uses.
class Line {
 public:
  Line(int process, int number)
      : sender_(mpi().sender(process, tag_of(number))),
        receiver_(mpi().receiver(process, tag_of(number))) {}

  void say(std::string words) {
    words.resize(padded(words.size() + 1));
    PLAIT_ASSERT(sender_->write(std::as_bytes(std::span(words))) == words.size());
    sender_->flush();
  }

  std::string hear() {
    while (receiver_->readable().empty()) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::string words = reinterpret_cast<const char*>(receiver_->readable().data());
    receiver_->consume(receiver_->readable().size());
    return words;
  }

 private:
  /// A receiver receives ahead, so on a shared tag it would swallow the next job's first text.
  static int tag_of(int number) { return 40'000 + 100 * jobs_begun + number; }

  std::shared_ptr<Sender> sender_;
  std::shared_ptr<Receiver> receiver_;
};

using Body = std::function<void(const JobConfig&)>;

/// In process 0, which plays the launcher. A rank that is elsewhere has a thread that stands for
/// it.
std::optional<JobResult> lead(const JobConfig& job, const Body& body) {
  std::optional<JobResult> job_result;
  try {
    job_result = run_job_clients(job, [&](const JobConfig& config) {
      if (config.rank % mpi().size() == 0) return body(config);
      Line line(config.rank % mpi().size(), config.rank);
      line.say(text("{} {}", config.master_port, config.token));
      if (const std::string error = line.hear(); !error.empty()) fail("{}", error);
    });
  } catch (const std::exception& error) {
    job_result = JobResult{.report = text("a rank threw: {}", error.what())};
  }
  for (int process = 1; process < mpi().size(); ++process) {
    Line(process, job.world_size).say(job_result ? job_result->report : "");
  }
  return job_result;
}

std::optional<JobResult> follow(JobConfig job, const Body& body) {
  const auto run = [&](JobConfig config) {
    Line line(0, config.rank);
    const std::string words = line.hear();
    config.master_port = std::stoi(words);
    config.token = words.substr(words.find(' ') + 1);
    try {
      body(config);
      line.say("");
    } catch (const std::exception& error) {
      line.say(error.what());
    }
  };
  job.launched = true;
  std::vector<std::thread> threads;
  for (job.rank = mpi().process(); job.rank < job.world_size; job.rank += mpi().size()) {
    job.local_rank = job.rank;
    threads.emplace_back(run, job);
  }
  for (std::thread& thread : threads) thread.join();
  const std::string report = Line(0, job.world_size).hear();
  return report.empty() ? std::nullopt : std::optional(JobResult{.report = report});
}

}  // namespace

std::vector<TransportKind> transports_to_test() {
  if (is_under_mpirun()) return {TransportKind::kMpi};
  return {TransportKind::kSharedMemory, TransportKind::kTcp, TransportKind::kAuto};
}

std::string name_transport(const testing::TestParamInfo<TransportKind>& info) {
  return std::array{"Mixed", "Shm", "Tcp", "Mpi"}.at(static_cast<int>(info.param));
}

std::optional<JobResult> run_ranks(int world_size, TransportKind transport, const Body& body) {
  JobConfig job{.world_size = world_size, .transport = transport, .timeout_seconds = 120};
  if (transport == TransportKind::kAuto) {
    job.node_count = 2;
    job.node_sizes = {(world_size + 1) / 2, world_size / 2};
  }
  if (transport != TransportKind::kMpi) return run_job_clients(job, body);
  ++jobs_begun;
  return mpi().process() == 0 ? lead(job, body) : follow(job, body);
}

}  // namespace plait
