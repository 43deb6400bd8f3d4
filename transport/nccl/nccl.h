#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/dtype.h"

namespace plait {

/// NCCL as the CUDA plug-in offers it. No call waits for another rank, so that a communicator can
/// always be aborted. A failure is an Error.
class Nccl {
 public:
  using Id = std::array<std::byte, 128>;
  using Communicator = void*;

  struct Call {
    enum class Kind : uint8_t {
      kSend,
      kReceive,
      kAllReduce,
      kReduceScatter,
      kAllGather,
      kBroadcast
    };
    Kind kind;
    const std::byte* from;
    std::byte* to;
    /// Of the smaller buffer.
    int64_t nbytes;
    /// The peer or the root, as an index into the communicator.
    int peer = 0;
    /// Of the elements that are summed.
    DType dtype = DType::kUInt8;
  };

  static constexpr bool can_sum(DType dtype) { return dtype != DType::kInt16; }

  virtual ~Nccl() = default;

  virtual Id new_id() const = 0;
  virtual Communicator open(const Id& id, int size, int index) const = 0;
  /// Whether the last `open`, `issue` or `flush` has ended; only then is its work on the stream.
  virtual bool is_ready(Communicator communicator) const = 0;
  /// The calls make progress together.
  virtual void issue(Communicator communicator, std::span<const Call> calls,
                     void* stream) const = 0;
  virtual void flush(Communicator communicator) const = 0;
  /// For one that has been flushed.
  virtual void close(Communicator communicator) const = 0;
  /// Ends its kernels, whatever they wait for, and closes it.
  virtual void abort(Communicator communicator) const noexcept = 0;
};

}  // namespace plait
