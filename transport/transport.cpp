#include "transport/transport.h"

#include <atomic>
#include <thread>

#include "control/system.h"
#include "core/error.h"
#include "transport/engine.h"
#include "transport/mpi/mpi_fabric.h"
#include "transport/nccl/nccl_transport.h"
#include "transport/socket_fabric.h"

namespace plait {
namespace {

void validate(const Exchange& exchange, const JobConfig& config) {
  const auto require_peer = [&](int peer) {
    PLAIT_ASSERT(peer != config.rank);
    if (peer < 0 || peer >= config.world_size) {
      fail("there is no rank {} in a job of {}", peer, config.world_size);
    }
  };
  for (const Send& send : exchange.sends) require_peer(send.peer);
  for (int index = 0; index < std::ssize(exchange.receives); ++index) {
    const Receive& receive = exchange.receives[index];
    require_peer(receive.peer);
    PLAIT_ASSERT(receive.after_receive < index);
    PLAIT_ASSERT(receive.after_send < std::ssize(exchange.sends));
  }
}

}  // namespace

struct Transport::State {
  explicit State(Member& member) : member(member) {}

  /// Gives one thread at a time the engine. A mutex would block with Python's GIL held, while the
  /// thread that has the engine needs the GIL to finish.
  class [[nodiscard]] Turn {
   public:
    explicit Turn(State& state) : state_(state) {
      const std::thread::id self = std::this_thread::get_id();
      for (std::thread::id holder; !state.user.compare_exchange_strong(holder, self); holder = {}) {
        if (holder == self) {
          fail("a signal handler cannot communicate while its rank waits in another transfer");
        }
        state.member.block([] { std::this_thread::sleep_for(std::chrono::microseconds(100)); });
      }
    }
    ~Turn() { state_.user.store({}, std::memory_order_release); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    State& state_;
  };

  void run(const Exchange& exchange) {
    const Turn turn(*this);
    engine->run(exchange);
  }

  Member& member;
  std::optional<Engine> engine;
  std::optional<NcclTransport> nccl;
  std::atomic<std::thread::id> user;
  std::optional<Staging> scratch;
};

Transport::Transport(Member& member) : state_(std::make_unique<State>(member)) {
  const JobConfig& config = member.config();
  if (config.world_size == 1 || member.is_bystander()) return;
  const bool uses_mpi = config.transport == TransportKind::kMpi;
  state_->engine.emplace(member, uses_mpi ? make_mpi_fabric(member) : make_socket_fabric(member));
}

Transport::~Transport() {
  // A forked child shares its links with the rank, and closing them properly would disturb it.
  if (state_->engine && state_->member.is_bystander()) {
    [[maybe_unused]] const State* abandoned = state_.release();
  }
}

NcclTransport& Transport::nccl(Device& device) {
  return state_->nccl ? *state_->nccl : state_->nccl.emplace(*this, state_->member, device);
}

std::byte* Transport::scratch(size_t bytes) {
  if (!state_->scratch) state_->scratch.emplace(bytes);
  PLAIT_ASSERT(bytes <= state_->scratch->size());
  return state_->scratch->at(0);
}

Event Transport::exchange(Stream& stream, const Exchange& exchange) {
  if (exchange.sends.empty() && exchange.receives.empty()) return stream.record();
  validate(exchange, state_->member.config());
  state_->member.require_job();
  if (Device* device = stream.device()) return nccl(*device).exchange(stream, exchange);
  if (stream.is_immediate()) {
    state_->run(exchange);
  } else {
    stream.run([state = state_.get(), exchange] { state->run(exchange); });
  }
  return stream.record();
}

}  // namespace plait
