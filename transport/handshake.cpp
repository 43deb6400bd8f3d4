#include "transport/handshake.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

namespace plait {
namespace {

constexpr char kVersion = 1;
constexpr size_t kRankBytes = 4;

size_t body_size(FrameKind kind) {
  return kind == FrameKind::kClaim ? kRankBytes + 2 * sizeof(Secret) : sizeof(Secret);
}

std::string prefix_of(FrameKind kind) {
  return {'p', 'l', 't', 'd', kVersion, static_cast<char>(kind), static_cast<char>(body_size(kind)),
          0};
}

std::string little_endian(uint32_t number) {
  std::string bytes;
  for (; bytes.size() < kRankBytes; number >>= 8) bytes += static_cast<char>(number & 0xff);
  return bytes;
}

Secret secret_at(std::string_view body, size_t offset) {
  Secret secret;
  body.copy(secret.data(), secret.size(), offset);
  return secret;
}

}  // namespace

FrameReader::FrameReader(FrameKind kind)
    : kind_(kind), size_(kFramePrefixBytes + body_size(kind)) {}

Outcome FrameReader::advance(size_t count) {
  filled_ += count;
  const std::string_view start(bytes_.data(), std::min(filled_, kFramePrefixBytes));
  if (!prefix_of(kind_).starts_with(start)) return Outcome::kRefused;
  return filled_ < size_ ? Outcome::kPending : Outcome::kDone;
}

Handshake::Handshake(HandshakeParams params, FrameKind expected)
    : params_(std::move(params)), expected_(expected), reader_(expected) {}

Handshake Handshake::as_listener(HandshakeParams params, const Secret& nonce) {
  Handshake handshake(std::move(params), FrameKind::kClaim);
  handshake.listener_nonce_ = nonce;
  handshake.output_ = prefix_of(FrameKind::kChallenge).append(bytes_of(nonce));
  return handshake;
}

Handshake Handshake::as_caller(HandshakeParams params, const Secret& nonce, int rank) {
  Handshake handshake(std::move(params), FrameKind::kChallenge);
  handshake.caller_nonce_ = nonce;
  handshake.caller_ = rank;
  return handshake;
}

void Handshake::advance(size_t count) {
  outcome_ = reader_.advance(count);
  if (outcome_ == Outcome::kDone) answer(reader_.body());
}

std::string Handshake::take_output() { return std::exchange(output_, {}); }

Secret Handshake::proof(std::string_view role) const {
  return sign(bytes_of(params_.key), {role, params_.address, little_endian(caller_),
                                      bytes_of(listener_nonce_), bytes_of(caller_nonce_)});
}

void Handshake::answer(std::string_view body) {
  switch (expected_) {
    case FrameKind::kChallenge:
      listener_nonce_ = secret_at(body, 0);
      output_ += prefix_of(FrameKind::kClaim) + little_endian(caller_);
      output_.append(bytes_of(caller_nonce_)).append(bytes_of(proof("caller")));
      reader_ = FrameReader(expected_ = FrameKind::kWelcome);
      outcome_ = Outcome::kPending;
      return;
    case FrameKind::kClaim:
      for (size_t i = 0; i < kRankBytes; ++i) {
        caller_ |= uint32_t{static_cast<uint8_t>(body[i])} << 8 * i;
      }
      caller_nonce_ = secret_at(body, kRankBytes);
      if (!is_same(secret_at(body, kRankBytes + sizeof(Secret)), proof("caller"))) break;
      output_ += prefix_of(FrameKind::kWelcome).append(bytes_of(proof("listener")));
      return;
    case FrameKind::kWelcome:
      if (is_same(secret_at(body, 0), proof("listener"))) return;
  }
  outcome_ = Outcome::kRefused;
}

Outcome drive_handshake(Handshake& handshake, int socket) {
  while (true) {
    // A new connection has room for a whole frame.
    const std::string output = handshake.take_output();
    if (!output.empty() && send(socket, output.data(), output.size(),
                                MSG_DONTWAIT | MSG_NOSIGNAL) != std::ssize(output)) {
      return Outcome::kRefused;
    }
    if (handshake.outcome() != Outcome::kPending) return handshake.outcome();
    const std::span<char> room = handshake.room();
    const ssize_t size = recv(socket, room.data(), room.size(), MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return Outcome::kPending;
    if (size <= 0) return Outcome::kRefused;
    handshake.advance(size);
  }
}

}  // namespace plait
