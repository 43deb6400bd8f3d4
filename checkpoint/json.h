#pragma once

// As much of JSON as the file formats need. It keeps the parser's large header in one source file.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace plait::checkpoint {

inline constexpr size_t kDeepestJson = 32;
/// A value takes more memory than its text, so the length of the text is not limit enough.
inline constexpr size_t kMostJsonValues = 16'000'000;

struct JsonMember;

struct Json {
  /// A bool, a fraction or a negative number. No field of ours may be one.
  struct Other {};
  using Array = std::vector<Json>;
  using Object = std::vector<JsonMember>;

  /// Null if the value is of another kind.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&value);
  }
  /// The member of an object, or a JSON null if there is none.
  const Json& operator[](std::string_view key) const;
  /// Empty unless it is an array of at most `most` whole numbers, none negative.
  std::optional<std::vector<uint64_t>> counts(size_t most) const;

  std::variant<std::nullptr_t, Other, uint64_t, std::string, Array, Object> value;
};

struct JsonMember {
  std::string key;
  Json value;
};

/// A ValueError about `what` unless `source` is one object, in UTF-8, in which no key repeats.
Json parse_object(std::string_view source, std::string_view what);

/// A string from a file, made short and printable for a message.
std::string in_quotes(std::string_view name);

}  // namespace plait::checkpoint
