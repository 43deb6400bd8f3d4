#include "checkpoint/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"

namespace plait::checkpoint {
namespace {

constexpr size_t kLengthBytes = 8;

constexpr std::pair<std::string_view, uint64_t> kElementBits[] = {
    {"BOOL", 8},        {"U8", 8},         {"I8", 8},      {"U16", 16},    {"I16", 16},
    {"U32", 32},        {"I32", 32},       {"U64", 64},    {"I64", 64},    {"F16", 16},
    {"BF16", 16},       {"F32", 32},       {"F64", 64},    {"C64", 64},    {"F4", 4},
    {"F6_E2M3", 6},     {"F6_E3M2", 6},    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},
    {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}};

constexpr std::pair<std::string_view, std::string_view> kLookalikes[] = {
    {"version https://git-lfs", "it is a Git LFS pointer; fetch the data with `git lfs pull`"},
    {"PK\x03\x04", "it is a zip archive, as PyTorch's own files are; convert it to safetensors"}};

std::string_view header_text(std::string_view file) {
  uint64_t length = 0;
  for (size_t i = 0; i < std::min(kLengthBytes, file.size()); ++i) {
    length |= uint64_t{static_cast<uint8_t>(file[i])} << (8 * i);
  }
  if (length <= kLongestHeader && kLengthBytes + length <= file.size()) {
    return file.substr(kLengthBytes, length);
  }
  for (const auto& [start, cause] : kLookalikes) {
    if (file.starts_with(start)) fail<ValueError>("{}", cause);
  }
  if (length > kLongestHeader) {
    fail<ValueError>(
        "it is not in the safetensors format: its header would have {} bytes, and the limit is {}",
        length, kLongestHeader);
  }
  fail<ValueError>("it is truncated: its {} bytes end inside the header", file.size());
}

Entry read_entry(const std::string& name, const Json& fields) {
  for (const char* key : {"dtype", "shape", "data_offsets"}) {
    if (fields[key].as<std::nullptr_t>() != nullptr) {
      fail<ValueError>("{} lacks its {}", in_quotes(name), key);
    }
  }
  TensorType type = read_type(name, fields);
  const Counts offsets = fields["data_offsets"].counts(2).value_or(Counts());
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail<ValueError>("{} has invalid data_offsets", in_quotes(name));
  }
  const uint64_t bytes = offsets[1] - offsets[0], bits = type.bits_of(type.shape);
  if (bits % 8 != 0 || bits / 8 != bytes) {
    fail<ValueError>("{} has {} bytes, but {} of shape [{}] needs {:.17g}", in_quotes(name), bytes,
                     type.code, fmt::format("{}", fmt::join(type.shape, ", ")), bits / 8.0);
  }
  return {name, std::move(type), offsets[0], offsets[1]};
}

void read_metadata(const Json& table, Header& header) {
  constexpr std::string_view kRule = "its __metadata__ must hold strings only";
  if (table.as<std::nullptr_t>() != nullptr) return;
  if (table.as<Json::Object>() == nullptr) fail<ValueError>("{}", kRule);
  for (const auto& [key, value] : *table.as<Json::Object>()) {
    if (value.as<std::string>() == nullptr) fail<ValueError>("{}", kRule);
    header.metadata.emplace_back(key, *value.as<std::string>());
  }
}

void check_tiling(const Header& header, uint64_t file_size) {
  std::vector<const Entry*> by_position;
  by_position.reserve(header.entries.size());
  for (const Entry& entry : header.entries) by_position.push_back(&entry);
  std::stable_sort(by_position.begin(), by_position.end(), [](const Entry* a, const Entry* b) {
    return std::pair(a->begin, a->end) < std::pair(b->begin, b->end);
  });
  uint64_t reached = 0;
  for (const Entry* entry : by_position) {
    if (entry->begin < reached) {
      fail<ValueError>("{} overlaps the tensor before it", in_quotes(entry->name));
    }
    if (entry->begin > reached) {
      fail<ValueError>("there is a gap of {} bytes before {}", entry->begin - reached,
                       in_quotes(entry->name));
    }
    reached = entry->end;
  }
  const uint64_t present = file_size - header.data_start;
  if (present < reached) {
    fail<ValueError>("it is truncated: it has {} bytes of data, and its tensors need {}", present,
                     reached);
  }
  if (present > reached) fail<ValueError>("{} bytes follow its last tensor", present - reached);
}

}  // namespace

uint64_t TensorType::bits_of(const Counts& sizes) const {
  uint64_t bits = element_bits;
  for (const uint64_t size : sizes) bits *= size;
  return bits;
}

TensorType read_type(std::string_view name, const Json& fields) {
  const auto* code = fields["dtype"].as<std::string>();
  if (code == nullptr) fail<ValueError>("{} has an unknown dtype", in_quotes(name));
  const auto* known = std::find_if(std::begin(kElementBits), std::end(kElementBits),
                                   [&](const auto& each) { return each.first == *code; });
  if (known == std::end(kElementBits)) {
    fail<ValueError>("{} has the unknown dtype {}", in_quotes(name), in_quotes(*code));
  }
  const std::optional<Counts> shape = fields["shape"].counts(kMostAxes);
  if (!shape) fail<ValueError>("{} has an invalid shape", in_quotes(name));
  // The strides of an empty tensor can overflow too, so a size of 0 counts as 1.
  int64_t bits = known->second;
  for (const uint64_t size : *shape) {
    if (__builtin_mul_overflow(bits, std::max<uint64_t>(size, 1), &bits)) {
      fail<ValueError>("the size of {} overflows", in_quotes(name));
    }
  }
  return {*code, *shape, known->second};
}

Header read_header(std::string_view file) {
  const std::string_view source = header_text(file);
  const Json root = parse_object(source, "its header");
  Header header{.data_start = kLengthBytes + source.size()};
  for (const auto& [name, fields] : *root.as<Json::Object>()) {
    if (name == "__metadata__") {
      read_metadata(fields, header);
    } else {
      header.entries.push_back(read_entry(name, fields));
    }
  }
  check_tiling(header, file.size());
  return header;
}

}  // namespace plait::checkpoint
