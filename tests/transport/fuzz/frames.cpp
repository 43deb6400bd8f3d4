#include "core/error.h"
#include "transport/handshake.h"

namespace plait {
namespace {

const HandshakeParams kParams{{'k'}, "an address"};

/// Gives it at most `step` bytes at a time, and returns how many it took.
size_t feed(Handshake& end, std::string_view bytes, size_t step) {
  size_t taken = 0;
  while (end.outcome() == Outcome::kPending && taken < bytes.size()) {
    const std::span<char> room = end.room();
    PLAIT_ASSERT(!room.empty() && room.size() <= kMostFrameBytes);
    const size_t count = bytes.copy(room.data(), std::min(room.size(), step), taken);
    end.advance(count);
    taken += count;
  }
  return taken;
}

/// A stranger's bytes get nobody in, and only the first few are read.
void check_stranger(std::string_view bytes, size_t step) {
  // Nonces that the other check does not use, or the fuzzer could copy its proofs.
  Handshake listener = Handshake::as_listener(kParams, {'m'});
  Handshake caller = Handshake::as_caller(kParams, {'d'}, 1);
  PLAIT_ASSERT(feed(listener, bytes, step) <= kMostFrameBytes);
  PLAIT_ASSERT(feed(caller, bytes, step) <= 2 * kMostFrameBytes);
  PLAIT_ASSERT(listener.outcome() != Outcome::kDone && caller.outcome() != Outcome::kDone);
}

/// A true handshake, with `noise` laid over it, succeeds if and only if no bit has changed.
void check_meddling(std::string_view noise, size_t step) {
  Handshake listener = Handshake::as_listener(kParams, {'l'});
  Handshake caller = Handshake::as_caller(kParams, {'c'}, 70'000);
  bool is_changed = false;
  const auto pass = [&](Handshake& from, Handshake& to) {
    std::string bytes = from.take_output();
    for (size_t i = 0; i < bytes.size() && !noise.empty(); ++i, noise.remove_prefix(1)) {
      bytes[i] = static_cast<char>(bytes[i] ^ noise[0]);
      is_changed |= noise[0] != 0;
    }
    feed(to, bytes, step);
  };
  pass(listener, caller);
  pass(caller, listener);
  PLAIT_ASSERT((listener.outcome() == Outcome::kDone) == !is_changed);
  PLAIT_ASSERT(is_changed || listener.caller() == 70'000);
  pass(listener, caller);
  PLAIT_ASSERT((caller.outcome() == Outcome::kDone) == !is_changed);
}

}  // namespace
}  // namespace plait

/// The first byte says how the rest is cut up on its way.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data) + 1, size - 1);
  plait::check_stranger(bytes, 1 + data[0]);
  plait::check_meddling(bytes, 1 + data[0]);
  return 0;
}
