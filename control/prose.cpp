#include "control/prose.h"

#include <algorithm>

#include "core/error.h"

namespace plait {

std::string name_ranks(std::vector<int> ranks) {
  constexpr int kMostRuns = 8;
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::string names = ranks.size() == 1 ? "rank " : "ranks ";
  for (int first = 0, runs = 0; first < std::ssize(ranks); ++runs) {
    if (runs == kMostRuns) return names + text(" and {} more", ranks.size() - first);
    int last = first;
    while (last + 1 < std::ssize(ranks) && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;
    names += text("{}{}", first > 0 ? ", " : "", ranks[first]);
    if (last > first) names += text("-{}", ranks[last]);
    first = last + 1;
  }
  return names;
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

Lines split_lines(const std::string& text) {
  Lines lines;
  for (size_t first = 0; first < text.size();) {
    const size_t end = std::min(text.find('\n', first), text.size());
    lines.push_back(text.substr(first, end - first));
    first = end + 1;
  }
  return lines;
}

std::string join_lines(const Lines& lines) {
  std::string joined;
  for (size_t i = 0; i < lines.size(); ++i) joined += (i > 0 ? "\n" : "") + lines[i];
  return joined;
}

Lines shortened(Lines lines, int limit, int head) {
  if (std::ssize(lines) <= limit) return lines;
  const int64_t gap = std::ssize(lines) - limit + 1;
  lines.erase(lines.begin() + head + 1, lines.begin() + head + gap);
  lines[head] = text("  ... {} more lines", gap);
  return lines;
}

}  // namespace plait
