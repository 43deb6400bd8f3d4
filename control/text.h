#pragma once

// Text utilities for reports and messages.

#include <string>
#include <vector>

namespace plait {

using Lines = std::vector<std::string>;
using Row = std::vector<std::string>;

/// "rank 3" or "ranks 0, 2, 4-7".
std::string name_ranks(std::vector<int> ranks);
std::string name_nodes(std::vector<int> nodes);
/// Such as {"0", "2", "4-7"}, of sorted numbers. Only `shortest` or more in a row make a range.
Lines ranges_of(const std::vector<int>& numbers, int shortest);

/// Why something that has not been heard counts as lost.
std::string silence_for(double heartbeat_seconds);

/// "an all_gather", "a send".
std::string with_article(const std::string& noun);

/// Aligns the columns, and leaves out those that are empty in every row.
Lines tabulate(const std::vector<Row>& rows, const std::string& indent);

/// Without white space at either end.
std::string trimmed(std::string_view text);
/// A separator at the very end starts no further part.
Lines split(const std::string& text, char separator);
std::string join(const Lines& parts, std::string_view separator);
Lines split_lines(const std::string& text);
std::string join_lines(const Lines& lines);

/// At most `limit` lines: the first `head`, a note of the gap, and the last ones.
Lines shortened(Lines lines, int limit, int head);

}  // namespace plait
