#include "control/text.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"

namespace plait {
namespace {

std::string name_numbered(const std::string& noun, std::vector<int> numbers) {
  constexpr size_t kMostRanges = 8;
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  Lines ranges = ranges_of(numbers, 3);
  std::string rest;
  if (ranges.size() > kMostRanges) {
    const auto first_left_out = std::ranges::find(numbers, std::stoi(ranges[kMostRanges]));
    rest = text(" and {} more", numbers.end() - first_left_out);
    ranges.resize(kMostRanges);
  }
  return noun + (numbers.size() == 1 ? " " : "s ") + join(ranges, ", ") + rest;
}

}  // namespace

Lines ranges_of(const std::vector<int>& numbers, int shortest) {
  Lines ranges;
  for (int first = 0, last = 0; first < std::ssize(numbers); first = ++last) {
    while (last + 1 < std::ssize(numbers) && numbers[last + 1] == numbers[last] + 1) ++last;
    if (last + 1 - first < shortest) last = first;
    ranges.push_back(last > first ? text("{}-{}", numbers[first], numbers[last])
                                  : std::to_string(numbers[first]));
  }
  return ranges;
}

std::string name_ranks(std::vector<int> ranks) { return name_numbered("rank", std::move(ranks)); }

std::string name_nodes(std::vector<int> nodes) { return name_numbered("node", std::move(nodes)); }

std::string silence_for(double heartbeat_seconds) {
  return text("it has been silent for {:g} s (PLAIT_HEARTBEAT_SECONDS)", heartbeat_seconds);
}

std::string with_article(const std::string& noun) {
  return (noun.find_first_of("aeiou") == 0 ? "an " : "a ") + noun;
}

Lines tabulate(const std::vector<Row>& rows, const std::string& indent) {
  // A row's last cell needs no padding, so a long one does not push the other rows apart.
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  Lines lines;
  for (const Row& row : rows) {
    std::string line = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      if (widths[i] > 0 || !row[i].empty()) line += text("{:{}}  ", row[i], widths[i]);
    }
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
  }
  return lines;
}

std::string trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return std::string(text.substr(0, text.find_last_not_of(kSpace) + 1));
}

Lines split(const std::string& text, char separator) {
  Lines parts;
  for (size_t first = 0; first < text.size();) {
    const size_t end = std::min(text.find(separator, first), text.size());
    parts.push_back(text.substr(first, end - first));
    first = end + 1;
  }
  return parts;
}

std::string join(const Lines& parts, std::string_view separator) {
  return fmt::format("{}", fmt::join(parts, separator));
}

Lines split_lines(const std::string& text) { return split(text, '\n'); }

std::string join_lines(const Lines& lines) { return join(lines, "\n"); }

Lines shortened(Lines lines, int limit, int head) {
  if (std::ssize(lines) <= limit) return lines;
  const int64_t gap = std::ssize(lines) - limit + 1;
  lines.erase(lines.begin() + head + 1, lines.begin() + head + gap);
  lines[head] = text("  ... {} more lines", gap);
  return lines;
}

}  // namespace plait
