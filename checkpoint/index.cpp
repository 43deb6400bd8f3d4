#include "checkpoint/index.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "checkpoint/checksum.h"
#include "core/error.h"

namespace plait::checkpoint {
namespace {

// The envelope is fixed text, so that the version and the checksum are known before any parsing.
constexpr std::string_view kOpening = R"({"format":"plait-checkpoint","version":)";
constexpr std::string_view kClosing = "}\n";

std::string heading(std::string_view sum) {
  return text(R"({}{},"checksum":"{}","contents":)", kOpening, kIndexVersion, sum);
}

void check_length(uint64_t bytes) {
  if (bytes > kLongestIndex) {
    fail<ValueError>("an index of {} bytes is over the limit of {}", bytes, kLongestIndex);
  }
}

std::string_view unseal(std::string_view file) {
  check_length(file.size());
  if (!file.starts_with(kOpening)) fail<ValueError>("it is damaged, or is no checkpoint's index");
  uint64_t version = 0;
  std::from_chars(file.data() + kOpening.size(), file.data() + file.size(), version);
  if (version > kIndexVersion) {
    fail<ValueError>("it has format version {}, and this plait reads up to {}; upgrade plait",
                     version, kIndexVersion);
  }
  const size_t start = heading(checksum("")).size();
  if (file.size() >= start + kClosing.size() && file.ends_with(kClosing)) {
    const std::string_view contents = file.substr(start, file.size() - start - kClosing.size());
    if (file.starts_with(heading(checksum(contents)))) return contents;
  }
  fail<ValueError>("it is damaged: its checksum does not match");
}

template <class Kind>
const Kind& required(const Json& object, std::string_view key) {
  const Kind* value = object[key].as<Kind>();
  if (value == nullptr) fail<ValueError>("a field \"{}\" is missing or of the wrong kind", key);
  return *value;
}

std::string read_file_name(const Json& value) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789-.";
  const auto* name = value.as<std::string>();
  if (name == nullptr || name->empty() || name->front() == '.' ||
      name->find_first_not_of(kAllowed) != name->npos) {
    fail<ValueError>("{} is not a plain file name", name != nullptr ? in_quotes(*name) : "a file");
  }
  return *name;
}

Piece read_piece(const Json& fields, const IndexedTensor& tensor, const Index& index) {
  const auto refuse = [&](std::string_view cause) {
    fail<ValueError>("a piece of {} {}", in_quotes(tensor.name), cause);
  };
  const Counts& whole = tensor.type.shape;
  const auto counts = [&](std::string_view key) {
    const std::optional<Counts> found = fields[key].counts(kMostAxes);
    if (!found || found->size() != whole.size()) refuse(text("has an invalid {}", key));
    return found.value_or(Counts());
  };
  Piece piece{required<uint64_t>(fields, "file"), counts("offset"), counts("shape"),
              required<std::string>(fields, "checksums")};
  if (piece.file >= index.files.size()) refuse("is in a file that is not listed");
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    if (piece.shape[axis] == 0) refuse("is empty");
    if (piece.offset[axis] > whole[axis] || piece.shape[axis] > whole[axis] - piece.offset[axis]) {
      refuse("lies outside it");
    }
  }
  const uint64_t bytes = (tensor.type.bits_of(piece.shape) + 7) / 8;
  const uint64_t chunks = (bytes - 1) / index.chunk_bytes + 1;
  if (piece.checksums.size() % kChecksumDigits != 0 ||
      piece.checksums.size() / kChecksumDigits != chunks) {
    refuse("has the wrong number of checksums");
  }
  return piece;
}

/// Every layout cuts a tensor as a grid, and a grid can be checked without comparing all pairs.
bool is_full_grid(const IndexedTensor& tensor) {
  const Counts& whole = tensor.type.shape;
  if (tensor.type.bits_of(whole) == 0) return true;  // No piece can lie inside it.
  uint64_t cells = 1;
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    std::set<std::pair<uint64_t, uint64_t>> spans;
    for (const Piece& piece : tensor.pieces) spans.emplace(piece.offset[axis], piece.shape[axis]);
    uint64_t reached = 0;
    for (const auto& [first, count] : spans) {
      if (first != reached) return false;
      reached += count;
    }
    if (reached != whole[axis]) return false;
    cells *= spans.size();
  }
  std::set<Counts> corners;
  for (const Piece& piece : tensor.pieces) corners.insert(piece.offset);
  return corners.size() == cells && tensor.pieces.size() == cells;
}

}  // namespace

std::string seal_index(std::string_view contents) {
  std::string file = heading(checksum(contents)).append(contents).append(kClosing);
  check_length(file.size());
  return file;
}

Index read_index(std::string_view file) {
  const Json root = parse_object(unseal(file), "it");
  Index index{.chunk_bytes = required<uint64_t>(root, "chunk_bytes"),
              .state = required<std::string>(root, "state"),
              .random = required<std::string>(root, "random")};
  if (index.chunk_bytes == 0) fail<ValueError>("its chunk_bytes is 0");
  for (const Json& name : required<Json::Array>(root, "files")) {
    index.files.push_back(read_file_name(name));
  }
  for (const auto& [name, fields] : required<Json::Object>(root, "tensors")) {
    IndexedTensor tensor{name, read_type(name, fields)};
    for (const Json& piece : required<Json::Array>(fields, "pieces")) {
      tensor.pieces.push_back(read_piece(piece, tensor, index));
    }
    if (!is_full_grid(tensor)) {
      fail<ValueError>("the pieces of {} do not cover it exactly once", in_quotes(name));
    }
    index.tensors.push_back(std::move(tensor));
  }
  return index;
}

}  // namespace plait::checkpoint
