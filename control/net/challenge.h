#pragma once

// The three messages that open a connection to the control port. Each side signs both nonces with
// the token. The caller goes first, so that a stranger gets nothing to test guesses against.

#include "control/net/secret.h"

namespace plait {

using Magic = std::array<char, 8>;
inline constexpr Magic kControlMagic{'p', 'l', 'a', 'i', 't', 'j', 'o', 'b'};

struct Challenge {
  Magic magic = kControlMagic;
  Secret nonce;
};

struct Response {
  Magic magic = kControlMagic;
  Secret nonce;
  Secret proof;
};

struct AuthReply {
  Secret proof{};  ///< Zeros for a caller that is refused.
};

enum class Side { kCaller, kCoordinator };

inline Secret proof_by(Side side, std::string_view token, const Challenge& challenge,
                       const Response& response) {
  return sign(token, {side == Side::kCaller ? "control caller" : "control coordinator",
                      bytes_of(challenge.nonce), bytes_of(response.nonce)});
}

}  // namespace plait
