#pragma once

// A rank's part of a compiled graph, as plain data.

#include <string>
#include <vector>

#include "core/region.h"
#include "core/site.h"
#include "plan/form.h"

namespace plait::plan {

inline constexpr int kNoBuffer = -1;
inline constexpr int64_t kAlignment = 64;

constexpr int64_t aligned(int64_t nbytes) {
  return (nbytes + kAlignment - 1) / kAlignment * kAlignment;
}

enum class Role : uint8_t {
  kChunk,        ///< Shares the chunk with others that are live at other steps.
  kAccumulator,  ///< Sums a gradient over the micro-batches.
  kInput,
  kOutput,  ///< New for each run.
  kVariable
};

struct Buffer {
  Role role = Role::kChunk;
  /// By any rank, since all of them count the writes to a global tensor.
  bool is_written = false;
  std::string name;
  /// The path of the module that made it, and the user's line. Both live for ever.
  const char* module = "";
  const Site* site = nullptr;
  /// Of the whole tensor, of which it holds this rank's region.
  Meta meta;
  int64_t nbytes = 0;
  /// It is used by the steps from `first` up to, but not including, `end`.
  int first = 0, end = 0;
  /// The buffer whose memory it takes over as that one dies, and the first that had that memory.
  int in_place_of = kNoBuffer, first_owner = kNoBuffer;
  /// In the chunk, unless it takes over.
  int64_t offset = 0;

  bool is_used() const { return first < end; }
  int64_t aligned_bytes() const { return aligned(nbytes); }
};

/// A view whose address is an offset into a buffer. With no buffer, its data is not used.
struct Operand {
  int buffer = kNoBuffer;
  int64_t offset = 0;
  std::shared_ptr<const Form> form;

  const View& view() const { return form->view; }
  const Meta& meta() const { return form->meta; }
};

/// Run-time scalars come from one table. The host gives numbers, such as a learning rate, and each
/// random draw gives a seed and an offset.
constexpr int32_t number_slot(int32_t index) { return 3 * index; }
constexpr int32_t seed_slot(int32_t draw) { return 3 * draw + 1; }
constexpr int32_t offset_slot(int32_t draw) { return 3 * draw + 2; }
constexpr bool is_drawn(int32_t slot) { return slot >= 0 && slot % 3 != 0; }

/// `kCollect` copies a micro-batch's results into the outputs.
enum class Phase : uint8_t { kPrologue, kForward, kBackward, kCollect, kEpilogue, kUpdate };

struct Step {
  enum class Kind : uint8_t { kKernel, kCopy, kZero, kTransfer };
  struct Move {
    Meta source;
    Layout target;
  };

  Kind kind = Kind::kKernel;
  /// Of a transfer.
  Reduction reduction = Reduction::kSum;
  // For reports.
  Phase phase = Phase::kForward;
  int micro_batch = 0;

  /// The op's name, or for a transfer that of the call that needed it. It lives for ever.
  const char* op = "";
  const Site* site = nullptr;
  std::vector<Operand> reads, writes;

  // Of a kernel. Steps that are alike share the setup.
  std::shared_ptr<const KernelSetup> setup;
  std::vector<Scalar> scalars;

  /// Of a transfer: one for each read and write.
  std::vector<Move> moves;
};

/// A part of the forward pass that is computed again in the backward pass.
struct Checkpoint {
  const char* module = "";
  std::vector<int> kept;
};

/// One stage's forward or backward pass over one micro-batch, and its slot in the schedule.
struct Turn {
  Placement stage;
  int micro_batch = 0;
  bool is_backward = false;
  int slot = 0;
};

/// The bytes that one rank holds.
struct Footprint {
  int rank = 0;
  int64_t chunk = 0, unreused = 0, variables = 0, lower_bound = 0;
};

struct Fragment {
  int rank = 0;
  /// The same on all ranks.
  Digest digest = 0;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<int> inputs, outputs;
  /// The steps from here on update the variables; the host may skip them after an overflow.
  int update_start = 0;
  int64_t chunk_bytes = 0;
  std::vector<Checkpoint> checkpoints;
  /// Of all ranks, so that one rank's fragment is enough for a report.
  std::vector<Turn> schedule;
  std::vector<Footprint> footprints;

  Dims shape_of(const Buffer& buffer) const { return region(buffer.meta, rank).size; }
  /// The buffer that owns the memory of `buffer`.
  int block_of(int buffer) const {
    return buffers[buffer].first_owner == kNoBuffer ? buffer : buffers[buffer].first_owner;
  }
  /// Call it in the order of the steps.
  void hand_over(int from, int to) {
    buffers[to].in_place_of = from;
    buffers[to].first_owner = block_of(from);
  }
};

}  // namespace plait::plan
