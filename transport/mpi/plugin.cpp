// libplait_mpi.so: streams of bytes as MPI messages, through a fixed ring of buffers on each link.

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>
#include <thread>

#include "transport/mpi/mpi_world.h"

namespace plait {
namespace {

using namespace std::chrono_literals;

/// The largest message, and how many of that size may be on their way over one link.
constexpr size_t kPiece = 256 * 1024, kPieces = 4;

class MpiSender;
class MpiReceiver;

class World final : public MpiWorld {
 public:
  bool is_running() const override;
  const char* start() override;
  int process() const override { return process_; }
  int size() const override { return size_; }
  std::shared_ptr<Sender> sender(int process, int tag) override;
  std::shared_ptr<Receiver> receiver(int process, int tag) override;

  /// Sees the sender's messages through, even if the rank goes on to compute.
  void escort(std::shared_ptr<MpiSender> sender) {
    if (sending_.insert(std::move(sender)).second && is_escort_idle_) has_sends_.notify_one();
  }

  /// Held around every call of MPI, none of which blocks.
  std::mutex mutex;
  /// Null before the start, and once MPI is being finalised.
  MPI_Comm communicator = MPI_COMM_NULL;
  std::set<MpiReceiver*> receivers;

 private:
  void keep_sends_moving();
  void stop();

  int process_ = 0, size_ = 0;
  pid_t owner_ = 0;
  std::set<std::shared_ptr<MpiSender>> sending_;
  std::condition_variable has_sends_;
  bool is_escort_idle_ = false;
};

class MpiSender final : public Sender, public std::enable_shared_from_this<MpiSender> {
 public:
  MpiSender(World& world, int process, int tag) : world_(world), process_(process), tag_(tag) {}

  std::span<std::byte> writable() override {
    const std::lock_guard lock(world_.mutex);
    if (room() < kPiece) reap();
    const size_t offset = committed_ % ring_.size();
    // A message neither wraps around nor outgrows the receiver's buffer.
    const size_t piece_end = kPiece - offset % kPiece;
    return {ring_.at(offset), broken_ ? 0 : std::min(room(), piece_end)};
  }

  void commit(size_t bytes) override {
    committed_ += bytes;
    if (committed_ % kPiece == 0) flush();
  }

  bool flush() override {
    if (posted_ == committed_) return true;
    const std::lock_guard lock(world_.mutex);
    Message message{MPI_REQUEST_NULL, committed_};
    broken_ =
        broken_ || world_.communicator == MPI_COMM_NULL ||
        MPI_Isend(ring_.at(posted_ % ring_.size()), static_cast<int>(committed_ - posted_),
                  MPI_BYTE, process_, tag_, world_.communicator, &message.request) != MPI_SUCCESS;
    if (broken_) return false;
    posted_ = committed_;
    messages_.push_back(message);
    if (!reap()) world_.escort(shared_from_this());
    return true;
  }

  bool is_broken() const override {
    const std::lock_guard lock(world_.mutex);
    return broken_;
  }

  // These two need the lock.

  /// Takes back the memory of the messages that have gone, and says whether none is left to watch.
  bool reap() {
    while (!messages_.empty() && !broken_) {
      int is_done = 0;
      broken_ = MPI_Test(&messages_.front().request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS;
      if (is_done == 0) return broken_;
      released_ = messages_.front().end;
      messages_.pop_front();
    }
    return true;
  }

  void abandon() {
    for (Message& message : messages_) MPI_Request_free(&message.request);
    messages_.clear();
    broken_ = true;
  }

 private:
  struct Message {
    MPI_Request request;
    uint64_t end;
  };

  size_t room() const { return ring_.size() - (committed_ - released_); }

  World& world_;
  const int process_, tag_;
  Staging ring_{kPieces * kPiece};
  uint64_t committed_ = 0, posted_ = 0, released_ = 0;
  std::deque<Message> messages_;
  bool broken_ = false;
};

/// One buffer fills while the other is read.
class MpiReceiver final : public Receiver {
 public:
  MpiReceiver(World& world, int process, int tag) : world_(world), process_(process), tag_(tag) {
    const std::lock_guard lock(world_.mutex);
    world_.receivers.insert(this);
    for (size_t buffer = 0; buffer < requests_.size(); ++buffer) post(buffer);
  }

  ~MpiReceiver() override {
    const std::lock_guard lock(world_.mutex);
    cancel();
    world_.receivers.erase(this);
  }

  std::span<const std::byte> readable() override {
    if (!arrived_.empty()) return arrived_;
    const std::lock_guard lock(world_.mutex);
    if (broken_) return {};
    int is_done = 0, size = 0;
    MPI_Status status;
    broken_ = MPI_Test(&requests_[current_], &is_done, &status) != MPI_SUCCESS;
    if (broken_ || is_done == 0) return {};
    MPI_Get_count(&status, MPI_BYTE, &size);
    return arrived_ = {buffers_.at(current_ * kPiece), static_cast<size_t>(size)};
  }

  void consume(size_t bytes) override {
    arrived_ = arrived_.subspan(bytes);
    if (bytes == 0 || !arrived_.empty()) return;
    const std::lock_guard lock(world_.mutex);
    post(current_);
    current_ = (current_ + 1) % requests_.size();
  }

  bool is_broken() const override {
    const std::lock_guard lock(world_.mutex);
    return broken_;
  }

  /// It needs the lock.
  void cancel() {
    for (MPI_Request& request : requests_) {
      if (request == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&request);
      MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    broken_ = true;
  }

 private:
  void post(size_t buffer) {
    broken_ = broken_ || world_.communicator == MPI_COMM_NULL ||
              MPI_Irecv(buffers_.at(buffer * kPiece), kPiece, MPI_BYTE, process_, tag_,
                        world_.communicator, &requests_[buffer]) != MPI_SUCCESS;
  }

  World& world_;
  const int process_, tag_;
  std::array<MPI_Request, 2> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL};
  Staging buffers_{2 * kPiece};
  size_t current_ = 0;
  std::span<const std::byte> arrived_;
  bool broken_ = false;
};

bool World::is_running() const {
  int is_initialised = 0;
  MPI_Initialized(&is_initialised);
  return is_initialised != 0;
}

const char* World::start() {
  const std::lock_guard lock(mutex);
  if (communicator != MPI_COMM_NULL) return nullptr;
  int is_finalised = 0, level = 0;
  MPI_Finalized(&is_finalised);
  if (is_finalised != 0) return "MPI has already been finalised in this process";
  if (is_running()) {
    // Whoever initialised it makes calls that the lock does not cover.
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_MULTIPLE) {
      return "MPI was initialised without MPI_THREAD_MULTIPLE; with mpi4py, leave rc.thread_level "
             "at \"multiple\"";
    }
  } else {
    if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level) != MPI_SUCCESS ||
        level < MPI_THREAD_SERIALIZED) {
      return "this MPI cannot be initialised for use by several threads";
    }
    owner_ = getpid();
    // Finalising waits for all processes, which after a failure may never come.
    const auto finalise = [](int status, void* self) {
      int is_over = 0;
      if (status != 0 || getpid() != static_cast<World*>(self)->owner_) return;
      if (MPI_Finalized(&is_over) == MPI_SUCCESS && is_over == 0) MPI_Finalize();
    };
    on_exit(finalise, this);
  }
  if (MPI_Comm_dup(MPI_COMM_WORLD, &communicator) != MPI_SUCCESS) {
    return "MPI cannot make a communicator";
  }
  MPI_Comm_set_errhandler(communicator, MPI_ERRORS_RETURN);
  MPI_Comm_rank(communicator, &process_);
  MPI_Comm_size(communicator, &size_);

  // The attributes of MPI_COMM_SELF are deleted as MPI_Finalize begins, whoever calls it.
  const auto on_delete = [](MPI_Comm, int, void* self, void*) {
    static_cast<World*>(self)->stop();
    return MPI_SUCCESS;
  };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  std::thread([this] { keep_sends_moving(); }).detach();
  return nullptr;
}

std::shared_ptr<Sender> World::sender(int process, int tag) {
  return std::make_shared<MpiSender>(*this, process, tag);
}

std::shared_ptr<Receiver> World::receiver(int process, int tag) {
  return std::make_shared<MpiReceiver>(*this, process, tag);
}

/// Most MPIs move a message only while its sender calls them.
void World::keep_sends_moving() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::unique_lock lock(mutex);
  while (true) {
    is_escort_idle_ = true;
    has_sends_.wait(lock, [&] { return !sending_.empty(); });
    is_escort_idle_ = false;
    for (auto pause = 100us; !sending_.empty(); pause = std::min(pause + pause / 8, 2000us)) {
      lock.unlock();
      std::this_thread::sleep_for(pause);
      lock.lock();
      if (communicator == MPI_COMM_NULL) return;
      if (std::erase_if(sending_, [](const auto& one) { return one->reap(); }) > 0) pause = 100us;
    }
  }
}

void World::stop() {
  const std::lock_guard lock(mutex);
  // They stay in the set, since MPI may still read their memory.
  for (const auto& sender : sending_) sender->abandon();
  for (MpiReceiver* receiver : receivers) receiver->cancel();
  communicator = MPI_COMM_NULL;
}

}  // namespace

MpiWorld* plait_mpi_world_v1() {
  static auto* const world = new World;
  return world;
}

}  // namespace plait
