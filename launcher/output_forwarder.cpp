#include "launcher/output_forwarder.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "core/error.h"

namespace plait::launcher {
namespace {

/// On a terminal, a line that stays unfinished for this long is taken to be a prompt.
constexpr std::chrono::milliseconds kPromptDelay{250};

bool is_same_file(int first, int second) {
  struct stat a {};
  struct stat b {};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

/// The reading and the writing end of a pseudo-terminal or, failing that, of a pipe.
std::pair<Descriptor, Descriptor> open_ends(bool terminal) {
  int ends[2];
  if (terminal && openpty(&ends[0], &ends[1], nullptr, nullptr, nullptr) == 0) {
    termios settings{};
    tcgetattr(ends[1], &settings);
    settings.c_oflag &= ~OPOST;  // The real terminal will add the carriage returns.
    tcsetattr(ends[1], TCSANOW, &settings);
  } else {
    checked(pipe(ends), "open a pipe");
  }
  for (int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Descriptor open_log(const OutputOptions& options, int rank, int stream) {
  const std::filesystem::path folder =
      std::filesystem::path(options.log_folder) / text("local_rank_{}", rank);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot make the log folder {}: {}", folder.string(), error.message());
  const std::filesystem::path file = folder / (stream == STDOUT_FILENO ? "stdout" : "stderr");
  const int mode = O_WRONLY | O_CREAT | O_CLOEXEC | (options.appends ? O_APPEND : O_TRUNC);
  return Descriptor(checked(open(file.c_str(), mode, 0666), "write " + file.string()));
}

}  // namespace

OutputForwarder::OutputForwarder(const OutputOptions& options, int ranks)
    : shares_file_(is_same_file(STDOUT_FILENO, STDERR_FILENO)) {
  for (int local_rank = 0; local_rank < ranks; ++local_rank) {
    const int rank = options.first_rank + local_rank;
    for (int stream : {STDOUT_FILENO, STDERR_FILENO}) {
      Channel& channel = channels_.emplace_back();
      channel.stream = stream;
      channel.shown = options.to_terminal && (options.shown_ranks.empty() ||
                                              std::ranges::count(options.shown_ranks, rank) > 0);
      channel.terminal = channel.shown && isatty(stream) != 0;
      std::tie(channel.output, channel.input) = open_ends(channel.terminal);
      if (options.to_files) channel.log = open_log(options, local_rank, stream);
      if (options.prefix) channel.source.prefix = text("[rank {}] ", rank);
    }
  }
  follow_window_size();
  thread_ = std::thread([this] { serve(); });
}

OutputForwarder::~OutputForwarder() {
  finish();
  thread_.join();
}

Descriptor OutputForwarder::take_input(int local_rank, int stream) {
  return std::move(channels_[2 * local_rank + (stream == STDERR_FILENO ? 1 : 0)].input);
}

void OutputForwarder::announce(const std::string& message, int stream) {
  const std::lock_guard lock(mutex_);
  announcements_.emplace_back(message, stream);
  wakeup_.notify();
}

void OutputForwarder::follow_window_size() {
  for (const Channel& channel : channels_) {
    winsize size{};
    if (!channel.terminal || ioctl(channel.stream, TIOCGWINSZ, &size) != 0) continue;
    // A bar that fills the width would wrap once it has its prefix.
    if (size.ws_col > channel.source.prefix.size()) size.ws_col -= channel.source.prefix.size();
    ioctl(channel.output.get(), TIOCSWINSZ, &size);
  }
}

bool OutputForwarder::finish() {
  std::unique_lock lock(mutex_);
  finishing_ = true;
  wakeup_.notify();
  return changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return finished_; });
}

void OutputForwarder::serve() {
  std::vector<pollfd> watched;
  for (bool finishing = false; !finishing;) {
    watched.clear();
    bool may_be_prompting = false;
    for (const Channel& channel : channels_) {
      watched.push_back({channel.ended ? -1 : channel.output.get(), POLLIN, 0});
      may_be_prompting |= channel.terminal && !channel.source.held.empty();
    }
    watched.push_back(wakeup_.watched());
    poll(watched.data(), watched.size(), may_be_prompting ? kPromptDelay.count() / 2 : -1);

    for (size_t i = 0; i < channels_.size(); ++i) {
      Channel& channel = channels_[i];
      if (watched[i].revents != 0) pass_on(channel);
      if (channel.terminal && Clock::now() > channel.read_at + kPromptDelay) {
        show(channel.stream, merger_for(channel.stream).release(channel.source));
      }
    }
    if (watched.back().revents == 0) continue;
    wakeup_.clear();
    std::unique_lock lock(mutex_);
    const auto announcements = std::exchange(announcements_, {});
    finishing = finishing_;
    lock.unlock();
    drain();
    for (const auto& [message, stream] : announcements) {
      show(stream, merger_for(stream).interject(message));
      for (const Channel& channel : channels_) {
        if (channel.log && channel.stream == stream) write_all(channel.log.get(), message + "\n");
      }
    }
  }
  for (Channel& channel : channels_) {
    show(channel.stream, merger_for(channel.stream).release(channel.source));
  }
  const std::lock_guard lock(mutex_);
  finished_ = true;
  changed_.notify_all();
}

void OutputForwarder::drain() {
  // Enough for a full pipe or terminal, but not for ever if a rank goes on writing.
  constexpr int kMostReads = 32;
  for (Channel& channel : channels_) {
    for (int reads = 0; reads < kMostReads && !channel.ended && pass_on(channel);) ++reads;
  }
}

bool OutputForwarder::pass_on(Channel& channel) {
  std::array<char, 65536> buffer;
  const ssize_t size = read(channel.output.get(), buffer.data(), buffer.size());
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  LineMerger& merger = merger_for(channel.stream);
  if (size <= 0) {
    channel.ended = true;
    show(channel.stream, merger.release(channel.source));
    return false;
  }
  const std::string_view bytes(buffer.data(), size);
  channel.read_at = Clock::now();
  if (channel.log && !write_all(channel.log.get(), bytes)) {
    const std::string reason = std::generic_category().message(errno);
    channel.log = {};
    show(STDERR_FILENO,
         merger_for(STDERR_FILENO).interject("plait: warning: a log file is cut short: " + reason));
  }
  if (channel.shown && !(muted_ && channel.stream == STDERR_FILENO)) {
    show(channel.stream, merger.take(channel.source, bytes));
  }
  return true;
}

void OutputForwarder::show(int stream, const std::string& text) {
  if (!write_all(stream, text) && errno == EPIPE) unread_ = true;
}

LineMerger& OutputForwarder::merger_for(int stream) {
  return mergers_[stream == STDERR_FILENO && !shares_file_ ? 1 : 0];
}

}  // namespace plait::launcher
