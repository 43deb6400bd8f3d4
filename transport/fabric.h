#pragma once

// What the exchange engine needs from a way of moving bytes. No call but `Fabric::sleep` blocks.

#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

namespace plait {

/// Links move whole cells, so that no element and no header is ever cut in two, and the staging
/// memory is aligned for any kernel. Every size below is a multiple of it.
inline constexpr size_t kCell = 64;

constexpr size_t whole_cells(size_t bytes) { return bytes / kCell * kCell; }
constexpr size_t padded(size_t bytes) { return whole_cells(bytes + kCell - 1); }

/// The sending end of a one-way stream of bytes.
class Outlet {
 public:
  virtual ~Outlet() = default;

  /// Staging memory to fill; empty if there is no room.
  virtual std::span<std::byte> writable() = 0;
  virtual void commit(size_t bytes) = 0;
  /// Takes a prefix of `bytes` by the shortest way, and returns its size.
  virtual size_t write(std::span<const std::byte> bytes) = 0;
  /// Passes on what has been committed, and says whether all of it needs no more help from us.
  virtual bool flush() = 0;
  virtual bool is_broken() const = 0;
};

/// The receiving end.
class Inlet {
 public:
  virtual ~Inlet() = default;

  /// Bytes that have arrived; empty if there are none.
  virtual std::span<const std::byte> readable() = 0;
  virtual void consume(size_t bytes) = 0;
  /// Fills a prefix of `bytes` by the shortest way, and returns its size. It may spoil the rest.
  virtual size_t read(std::span<std::byte> bytes) = 0;
  virtual bool is_broken() const = 0;
};

/// One rank's links. A sender opens each without the receiver's help, so the first small send to a
/// peer returns at once, like any other.
class Fabric {
 public:
  virtual ~Fabric() = default;

  /// What peers pass to `connect`. Its first word names the kind of fabric.
  virtual std::string address() const = 0;
  /// The fabric owns the links.
  virtual Outlet& connect(const std::string& address) = 0;
  /// Null until `peer` has connected.
  virtual Inlet* accept(int peer) = 0;
  /// Returns when one of these links can move, after `limit`, or sooner.
  virtual void sleep(std::span<Outlet* const> full, std::span<Inlet* const> empty,
                     std::chrono::microseconds limit) = 0;
};

}  // namespace plait
