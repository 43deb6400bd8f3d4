#include "launcher/hosts.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "control/env/variables.h"
#include "control/text.h"
#include "launcher/options.h"

namespace plait::launcher {
namespace {

constexpr size_t kLargestHostfile = 1 << 20;

int parse_ranks(const std::string& place, const std::string& words) {
  return parse_number(place + ": the number of slots", words, 1, kMostRanksOnNode);
}

/// ssh would take a leading dash for an option, and may hand the name to a shell in a ProxyCommand.
bool is_plain(const std::string& word) {
  return !word.empty() && word.front() != '-' && std::ranges::all_of(word, [](unsigned char c) {
    return (c < 128 && std::isalnum(c) != 0) ||
           std::string_view("._-:%@").find(c) != std::string::npos;
  });
}

/// Its `ranks` are zero if the word has no count.
Host parse_host(const std::string& place, const std::string& word) {
  Host host{word};
  const size_t colon = word.rfind(':');
  if (std::ranges::count(word, ':') == 1 || (colon != word.npos && word.rfind(']') == colon - 1)) {
    host = {word.substr(0, colon), parse_ranks(place, word.substr(colon + 1))};
  }
  if (const std::string name = host.name(); name.starts_with('[') && name.ends_with(']')) {
    host.login.replace(host.login.size() - name.size(), name.size(), name, 1, name.size() - 2);
  }
  if (!is_plain(host.login) || !is_plain(host.name())) {
    fail<ValueError>("{}: \"{}\" is not a host's name or address", place, word);
  }
  return host;
}

void add(Host host, int usual_ranks, std::vector<Host>& hosts) {
  if (host.ranks == 0) host.ranks = usual_ranks;
  const auto known = std::ranges::find(hosts, host.login, &Host::login);
  if (known == hosts.end()) {
    if (hosts.size() == kMostNodes) fail<ValueError>("a job has at most {} hosts", kMostNodes);
    return hosts.push_back(std::move(host));
  }
  known->ranks += host.ranks;
  if (known->ranks > kMostRanksOnNode) {
    fail<ValueError>("{} has more than {} slots", host.login, kMostRanksOnNode);
  }
}

/// Each "=" is a word of its own, whether or not it has spaces around it.
Lines words_of(const std::string& line) {
  std::string spaced;
  for (const char c : line.substr(0, line.find('#')))
    spaced += c == '=' ? " = " : std::string(1, c);
  std::istringstream input(spaced);
  return {std::istream_iterator<std::string>(input), {}};
}

Host parse_line(const std::string& place, const Lines& words) {
  Host host = parse_host(place, words.front());
  int most = 0;
  for (size_t i = 1; i < words.size(); i += 3) {
    std::string key = words[i];
    std::ranges::transform(key, key.begin(), [](unsigned char c) { return std::tolower(c); });
    const bool is_most = key == "max_slots" || key == "max-slots";  // Open MPI's.
    if ((key != "slots" && !is_most) || i + 2 >= words.size() || words[i + 1] != "=") {
      fail<ValueError>("{}: only slots=N may follow the host, but \"{}\" does", place, words[i]);
    }
    int& count = is_most ? most : host.ranks;
    if (count != 0) fail<ValueError>("{}: the number of slots is given twice", place);
    count = parse_ranks(place, words[i + 2]);
  }
  if (host.ranks == 0) host.ranks = most;
  return host;
}

std::string text_of(const std::string& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) fail<ValueError>("{} is a folder", path);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail<ValueError>("cannot open {}: {}", path, std::generic_category().message(errno));
  std::string contents(kLargestHostfile + 1, '\0');
  contents.resize(file.read(contents.data(), std::ssize(contents)).gcount());
  if (contents.size() > kLargestHostfile) {
    fail<ValueError>("{} is larger than a hostfile may be (1 MiB)", path);
  }
  if (contents.find('\0') != contents.npos) {
    fail<ValueError>("{} is not plain text; save it as UTF-8", path);
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  return contents.substr(contents.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

}  // namespace

std::vector<Host> parse_hosts(const std::string& list, int ranks) {
  std::vector<Host> hosts;
  for (const std::string& word : split(trimmed(list), ',')) {
    add(parse_host("--hosts", trimmed(word)), ranks, hosts);
  }
  if (hosts.empty()) fail<ValueError>("--hosts names no host");
  return hosts;
}

std::vector<Host> read_hostfile(const std::string& path, int ranks) {
  const std::string contents = text_of(path);
  const Lines lines = split(contents, contents.find('\n') != contents.npos ? '\n' : '\r');
  std::vector<Host> hosts;
  for (size_t i = 0; i < lines.size(); ++i) {
    const Lines words = words_of(lines[i]);
    if (!words.empty()) add(parse_line(text("{}, line {}", path, i + 1), words), ranks, hosts);
  }
  if (hosts.empty()) fail<ValueError>("{} names no host", path);
  return hosts;
}

}  // namespace plait::launcher
