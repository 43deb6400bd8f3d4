#include "launcher/line_merger.h"

#include <utility>

namespace plait::launcher {

std::string LineMerger::take(Source& source, std::string_view bytes) {
  constexpr size_t kLongestLine = 16 << 20;
  source.held += bytes;
  const size_t last_end = bytes.rfind('\n');
  const std::string_view rest = bytes.substr(last_end + 1);
  const bool continues = unfinished_ == &source && last_end == std::string_view::npos;
  if (continues || rest.find('\r') != std::string_view::npos || source.held.size() > kLongestLine) {
    return release(source);
  }
  return last_end == std::string_view::npos ? "" : emit(source, source.held.size() - rest.size());
}

std::string LineMerger::release(Source& source) { return emit(source, source.held.size()); }

std::string LineMerger::interject(const std::string& message) {
  Source launcher{.held = message + "\n"};
  return release(launcher);
}

std::string LineMerger::emit(Source& source, size_t count) {
  std::string_view text(source.held.data(), count);
  // A line that another source cut off has already been given its end.
  if (!text.empty() && std::exchange(source.cut_off, false) && text.front() == '\n') {
    text.remove_prefix(1);
  }
  std::string out;
  if (!text.empty() && unfinished_ != nullptr && unfinished_ != &source) {
    unfinished_->cut_off = true;
    // Bars draw over each other; anything else starts below.
    if (!is_bar_ || text.front() != '\r') {
      out += last_ = '\n';
      is_bar_ = false;
    }
  }
  for (char next : text) {
    if (next != '\r' && (last_ == '\n' || (last_ == '\r' && next != '\n'))) out += source.prefix;
    out += last_ = next;
    is_bar_ = next == '\r' || (is_bar_ && next != '\n');
  }
  if (!text.empty()) unfinished_ = last_ == '\n' ? nullptr : &source;
  source.held.erase(0, count);
  return out;
}

}  // namespace plait::launcher
