#pragma once

#include <functional>
#include <unordered_map>

#include "boxing/run.h"
#include "worker/decision.h"
#include "worker/generator.h"

namespace plait {

/// The few ops that the interpreter and autograd themselves need; the ops layer hands them over.
struct BasicOps {
  const Op* add;
  Tensor (*full)(Worker&, const Meta&, Scalar);
  /// Casts, broadcasts and boxes `source` into `target`.
  void (*assign)(const Tensor& target, const Tensor& source);
  Tensor (*sum_to_shape)(const Tensor&, const Dims&);
};

/// How a worker fits into the program around it.
struct Host {
  BlockingHook blocked;
  /// The line of the user's program that is running.
  std::function<const Site*()> locate;
  /// Makes the worker's stream run late; see Stream.
  std::optional<std::chrono::microseconds> stream_delay;
};

struct TransferEvent {
  const char* kind;
  Placement group;
  int64_t nbytes;    ///< Of the logical tensors.
  int64_t received;  ///< Payload that came to this rank.
  const Site* site;
};
using Trace = std::vector<TransferEvent>;

/// The state of one rank. One thread uses it at a time.
class Worker {
 public:
  Worker(JobConfig config, const BasicOps& ops, Host host = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  const JobConfig& config() const { return config_; }
  int rank() const { return config_.rank; }
  /// All ranks, in order.
  const Placement& world() const { return world_; }
  /// An Error if the job lacks a rank or the device of `placement`.
  void check_usable(const char* op, const Placement& placement) const;

  const BasicOps& ops() const { return ops_; }
  Member& member() { return member_; }
  Stream& stream() { return *stream_; }
  Allocator& allocator() { return allocator_; }
  DecisionCache& decisions() { return decisions_; }
  Generator& generator() { return generator_; }
  /// The user's line; in a backward pass, that of the forward op.
  const Site* site() const;

  /// Numbers autograd's nodes in the order that they are made.
  uint64_t next_sequence() { return ++sequence_; }
  /// An id for a tensor that is put together from local ones.
  TensorId next_assembled_id(const Placement& placement);

  // Transfers happen in the order of these calls, whichever stream they are on.

  /// Moves of one kind within one group, as one transfer.
  void transfer(std::span<boxing::Move> moves, const char* op,
                Reduction reduction = Reduction::kSum);
  /// The same on a second stream, while kernels carry on. Nothing may touch the memory until the
  /// event.
  Event start_transfer(std::span<boxing::Move> moves, const char* op);
  void exchange(Exchange exchange);

  /// Blocks in a way that the host can interrupt.
  void wait(const Event& event);
  /// Waits for all kernels and transfers.
  void synchronize();

  void start_trace(const std::shared_ptr<Trace>& trace) { traces_.push_back(trace); }
  void stop_trace(const std::shared_ptr<Trace>& trace) { std::erase(traces_, trace); }
  void note(const TransferEvent& event);

 private:
  void note(std::span<const boxing::Move> moves, const Site* site);
  void follow_side_stream();

  JobConfig config_;
  BasicOps ops_;
  Host host_;
  Placement world_;
  Member member_;
  Transport transport_;
  std::unique_ptr<Stream> stream_, side_stream_;
  Allocator allocator_;
  DecisionCache decisions_;
  Generator generator_;
  Event side_work_;
  uint64_t sequence_ = 0;
  std::unordered_map<Digest, uint64_t> assembled_;
  std::vector<std::shared_ptr<Trace>> traces_;
};

}  // namespace plait
