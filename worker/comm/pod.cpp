#include "worker/comm/pod.h"

#include "control/text.h"
#include "core/error.h"

namespace plait {
namespace {

constexpr size_t kMostRows = 8;

View view_of(std::span<std::byte> bytes) {
  return View::dense(bytes.data(), DType::kUInt8, {std::ssize(bytes)});
}

/// The memory is the caller's, so the exchange must be over before it returns.
void finish(Worker& worker, Exchange exchange, const char* op, const Placement& group) {
  if (exchange.sends.empty() && exchange.receives.empty()) return;
  exchange.labels.push_back({.kind = "handshake", .op = op, .site = worker.site(), .group = group});
  worker.exchange(exchange);
  worker.synchronize(DeviceType::kCpu);
}

}  // namespace

void all_gather_bytes(Worker& worker, const char* op, const Placement& group,
                      std::span<std::byte> all) {
  const size_t size = all.size() / group.size();
  const auto part = [&](int rank) {
    return view_of(all.subspan(group.index_of(rank) * size, size));
  };
  const MessageTag tag{mix(digest_of(op), group.digest()), 0};
  Exchange exchange;
  for (int peer : group.ranks()) {
    if (peer == worker.rank()) continue;
    exchange.sends.push_back({peer, tag, part(worker.rank())});
    exchange.receives.push_back({peer, tag, part(peer)});
  }
  finish(worker, std::move(exchange), op, group);
}

void broadcast_bytes(Worker& worker, const char* op, int root, std::span<const int> receivers,
                     std::span<std::byte> bytes) {
  const MessageTag tag{digest_of(op), 0};
  Exchange exchange;
  std::vector<int> group{root};
  for (int receiver : receivers) {
    if (receiver == root) continue;
    group.push_back(receiver);
    if (worker.rank() == root) exchange.sends.push_back({receiver, tag, view_of(bytes)});
    if (worker.rank() == receiver) exchange.receives.push_back({root, tag, view_of(bytes)});
  }
  finish(worker, std::move(exchange), op, Placement(DeviceType::kCpu, group, {std::ssize(group)}));
}

bool is_true_on_any_rank(Worker& worker, const char* op, const char* kind, bool mine) {
  const Placement& world = worker.world();
  const int ranks = world.size();
  const MessageTag tag{mix(digest_of(op), world.digest()), 0};
  std::byte known{mine};
  // After each round, a rank has heard of twice as many that come before it.
  for (int step = 1; step < ranks; step *= 2) {
    std::byte heard{};
    worker.exchange(
        {.sends = {{(worker.rank() + step) % ranks, tag, view_of({&known, 1})}},
         .receives = {{(worker.rank() - step + ranks) % ranks, tag, view_of({&heard, 1})}},
         .labels = {{.kind = kind, .op = op, .site = worker.site(), .group = world}}});
    worker.synchronize(DeviceType::kCpu);
    known |= heard;
  }
  return known != std::byte{};
}

std::vector<int> ranks_outside(const Worker& worker, const Placement& placement) {
  std::vector<int> outside = worker.world().ranks();
  std::erase_if(outside, [&](int rank) { return placement.contains(rank); });
  return outside;
}

FixedString::FixedString(std::string_view text) {
  size_t size = std::min(text.size(), sizeof(letters_) - 1);
  const auto continues_character = [](unsigned char byte) { return (byte & 0xc0) == 0x80; };
  while (size > 0 && size < text.size() && continues_character(text[size])) --size;
  text.copy(letters_, size);
}

std::string table_by_rank(std::span<const int> ranks, std::span<const FixedString> entries) {
  std::vector<std::pair<std::string, std::vector<int>>> rows;
  for (size_t i = 0; i < entries.size(); ++i) {
    auto row =
        std::ranges::find(rows, entries[i].str(), [](const auto& known) { return known.first; });
    if (row == rows.end()) row = rows.insert(row, {entries[i].str(), {}});
    row->second.push_back(ranks[i]);
  }
  std::string table;
  for (size_t i = 0; i < std::min(rows.size(), kMostRows); ++i) {
    table += text("\n  {:<10} {}", name_ranks(rows[i].second), rows[i].first);
  }
  if (rows.size() > kMostRows) table += text("\n  and {} more rows", rows.size() - kMostRows);
  return table;
}

}  // namespace plait
