#pragma once

// How the two ends of a new connection prove the job's key to each other, without sending it:
//
//   listener  challenge  a nonce
//   caller    claim      its rank, a nonce, and its proof
//   listener  welcome    its proof
//
// The caller proves first, so a stranger who calls gets nothing to test guesses against.

#include <span>
#include <string>

#include "control/net/secret.h"

namespace plait {

enum class FrameKind : char { kChallenge = 1, kClaim, kWelcome };

/// A frame is a mark, a version, its kind and its body's size in two bytes, and then the body.
inline constexpr size_t kFramePrefixBytes = 8;
/// Of the largest frame. Nothing that a stranger sends makes a reader hold more.
inline constexpr size_t kMostFrameBytes = kFramePrefixBytes + 4 + 2 * sizeof(Secret);

enum class Outcome { kPending, kDone, kRefused };

/// Reads one frame of a known kind, and no byte beyond it.
class FrameReader {
 public:
  explicit FrameReader(FrameKind kind);

  /// Where the next bytes go.
  std::span<char> room() { return std::span(bytes_).first(size_).subspan(filled_); }
  /// It refuses at the first byte that such a frame cannot have.
  Outcome advance(size_t count);
  std::string_view body() const {
    return std::string_view(bytes_.data(), size_).substr(kFramePrefixBytes);
  }

 private:
  FrameKind kind_;
  size_t size_, filled_ = 0;
  std::array<char, kMostFrameBytes> bytes_{};
};

/// What both ends know beforehand.
struct HandshakeParams {
  Secret key;
  /// The listener's, as it published it. A proof is good for no other.
  std::string address;
};

/// One end of the exchange. It does no input or output.
class Handshake {
 public:
  static Handshake as_listener(HandshakeParams params, const Secret& nonce);
  static Handshake as_caller(HandshakeParams params, const Secret& nonce, int rank);

  std::span<char> room() { return reader_.room(); }
  void advance(size_t count);
  /// What is now to be sent.
  std::string take_output();

  Outcome outcome() const { return outcome_; }
  bool is_challenged() const { return expected_ == FrameKind::kWelcome; }
  /// A listener may trust it once the outcome is `kDone`.
  uint32_t caller() const { return caller_; }

 private:
  Handshake(HandshakeParams params, FrameKind expected);
  Secret proof(std::string_view role) const;
  void answer(std::string_view body);

  HandshakeParams params_;
  FrameKind expected_;
  FrameReader reader_;
  Secret listener_nonce_{}, caller_nonce_{};
  uint32_t caller_ = 0;
  std::string output_;
  Outcome outcome_ = Outcome::kPending;
};

/// Takes a handshake as far as it goes without waiting. A connection that ends is a refusal.
Outcome drive_handshake(Handshake& handshake, int socket);

}  // namespace plait
