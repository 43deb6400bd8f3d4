#include "checkpoint/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace plait::checkpoint {
namespace {

/// Takes the parser's events. Its own tree would hide repeated keys and have no limits.
class Builder {
 public:
  explicit Builder(std::string_view what) : what_(what) {}

  Json take() { return std::move(root_); }

  bool null() { return add({}); }
  bool boolean(bool) { return add({Json::Other{}}); }
  bool number_integer(int64_t) { return add({Json::Other{}}); }
  bool number_unsigned(uint64_t number) { return add({number}); }
  bool number_float(double, const std::string&) { return add({Json::Other{}}); }
  bool binary(nlohmann::json::binary_t&) { return add({Json::Other{}}); }
  bool string(std::string& characters) { return add({characters}); }
  bool start_array(size_t) { return open({Json::Array{}}); }
  bool end_array() { return close(); }
  bool start_object(size_t) { return open({Json::Object{}}); }

  bool key(std::string& name) {
    std::get<Json::Object>(open_.back().value).push_back({name, {}});
    return true;
  }

  bool end_object() {
    const auto& members = std::get<Json::Object>(open_.back().value);
    std::vector<std::string_view> keys;
    keys.reserve(members.size());
    for (const JsonMember& member : members) keys.push_back(member.key);
    std::sort(keys.begin(), keys.end());
    const auto repeated = std::adjacent_find(keys.begin(), keys.end());
    if (repeated != keys.end()) refuse(text("the key {} appears twice", in_quotes(*repeated)));
    return close();
  }

  // The parser's own message quotes the input, which may not be text.
  bool parse_error(size_t position, const std::string&, const std::exception&) {
    refuse(text("it goes wrong at byte {}", position));
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    fail<ValueError>("{} is not valid JSON: {}", what_, cause);
  }

 private:
  bool add(Json value) {
    if (++count_ > kMostJsonValues) refuse(text("it has more than {} values", kMostJsonValues));
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* array = std::get_if<Json::Array>(&open_.back().value)) {
      array->push_back(std::move(value));
    } else {
      std::get<Json::Object>(open_.back().value).back().value = std::move(value);
    }
    return true;
  }

  bool open(Json container) {
    if (open_.size() == kDeepestJson) refuse(text("it nests deeper than {}", kDeepestJson));
    open_.push_back(std::move(container));
    return true;
  }

  bool close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }

  std::string_view what_;
  std::vector<Json> open_;
  Json root_;
  size_t count_ = 0;
};

}  // namespace

const Json& Json::operator[](std::string_view key) const {
  static const Json kNull;
  if (const auto* members = as<Object>()) {
    for (const JsonMember& member : *members) {
      if (member.key == key) return member.value;
    }
  }
  return kNull;
}

std::optional<std::vector<uint64_t>> Json::counts(size_t most) const {
  const auto* items = as<Array>();
  if (items == nullptr || items->size() > most) return std::nullopt;
  std::vector<uint64_t> numbers;
  for (const Json& item : *items) {
    if (item.as<uint64_t>() == nullptr) return std::nullopt;
    numbers.push_back(*item.as<uint64_t>());
  }
  return numbers;
}

Json parse_object(std::string_view source, std::string_view what) {
  Builder builder(what);
  // The parser would take it for the end, and ignore what follows.
  if (source.find('\0') != source.npos) builder.refuse("it has a NUL byte");
  nlohmann::json::sax_parse(source.begin(), source.end(), &builder);
  Json root = builder.take();
  if (root.as<Json::Object>() == nullptr) fail<ValueError>("{} is not a JSON object", what);
  return root;
}

std::string in_quotes(std::string_view name) {
  constexpr size_t kLongest = 200;
  std::string result = "'";
  for (const unsigned char byte : name) {
    const bool continues_character = (byte & 0xc0) == 0x80;
    if (result.size() > kLongest && !continues_character) return result + "...'";
    result += byte < ' ' ? text("\\x{:02x}", byte) : std::string(1, byte);
  }
  return result + "'";
}

}  // namespace plait::checkpoint
