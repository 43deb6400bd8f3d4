#pragma once

#include <string>
#include <string_view>

namespace plait::launcher {

/// Merges what several programs write into one text, in which no line holds parts of two. Each call
/// returns the text to write next.
class LineMerger {
 public:
  struct Source {
    std::string prefix;
    std::string held;  ///< The start of a line that has not ended yet.
    bool cut_off = false;
  };

  /// Holds back an unfinished line, unless a carriage return shows it to be a progress bar.
  std::string take(Source& source, std::string_view bytes);
  /// Lets the unfinished line through: it is a prompt, or the last output.
  std::string release(Source& source);
  /// A line of the launcher's own.
  std::string interject(const std::string& message);

 private:
  std::string emit(Source& source, size_t count);

  Source* unfinished_ = nullptr;  // Whose line the text ends in.
  bool is_bar_ = false;
  char last_ = '\n';
};

}  // namespace plait::launcher
