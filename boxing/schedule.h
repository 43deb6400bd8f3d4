#pragma once

// What one rank does in a move, round by round, as plain data.

#include <optional>
#include <vector>

#include "core/region.h"

namespace plait::boxing {

/// The memory in which a rank adds up what it only passes on.
inline constexpr int64_t kScratchBytes = 8 << 20;

/// The memory that holds a block.
struct Location {
  enum class Memory : uint8_t {
    kSource,
    kTarget,
    kMirror,  ///< Scratch memory that is laid out as the source region is.
    kSlot     ///< Scratch memory for this block alone.
  };
  Memory memory;
  int slot = 0;
};
inline constexpr Location kInSource{Location::Memory::kSource},
    kInTarget{Location::Memory::kTarget};

/// One end of a message.
struct Hop {
  int peer;
  Region block;
  Location at;
  /// What a block that arrives is added to.
  std::optional<Location> onto;
  /// The round's previous receive makes `onto`.
  bool follows_receive = false;
  /// The round's one send reads the same block of the source, which may be the target's memory.
  bool follows_send = false;
};

struct Copy {
  Region block;
  Location from, to;
};

/// Local copies, and then messages that make progress together.
struct Round {
  /// It is the same at both ends of a message. A rank skips the rounds that it has no part in.
  int number;
  std::vector<Copy> copies;
  std::vector<Hop> sends, receives;
};

struct Schedule {
  /// The block of the target that is cleared first.
  std::optional<Region> zeros;
  std::vector<Round> rounds;

  // The rest is the same on all ranks that exchange messages.

  /// Whether ranks pass on what they receive, by level or along trees.
  bool is_relayed = false;
  /// If the slots would not fit the scratch memory, every block is cut into this many slices along
  /// each axis, and the rounds are run once for each slice.
  Dims cuts;
  int64_t slot_bytes = 0, scratch_bytes = 0;
};

}  // namespace plait::boxing
