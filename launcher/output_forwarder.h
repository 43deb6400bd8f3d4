#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "control/wakeup_fd.h"
#include "launcher/line_merger.h"
#include "launcher/options.h"

namespace plait::launcher {

/// Passes the ranks' output on. It has a thread of its own, so that a reader that stalls, such as a
/// pager, cannot keep the launcher from ending the job.
class OutputForwarder {
 public:
  OutputForwarder(const OutputOptions& options, int ranks);
  ~OutputForwarder();

  /// Where a rank is to write `stream`, which is STDOUT_FILENO or STDERR_FILENO. It is a terminal
  /// if the launcher's own is, so that progress bars and colours work. Call it once for each.
  Descriptor take_input(int local_rank, int stream);

  /// Writes a line of the launcher's own, after all that the ranks have written so far.
  void announce(const std::string& message, int stream);
  /// From now on, the ranks' stderr goes to the log files only.
  void mute_errors() { muted_ = true; }
  void follow_window_size();
  /// Whether the reader of the launcher's output has gone, as `head` does.
  bool is_unread() const { return unread_; }

  /// Writes what is left and stops. It waits a moment for that, and says whether it is done.
  bool finish();

 private:
  struct Channel {
    int stream = 0;
    bool shown = false, terminal = false, ended = false;
    Descriptor output, input, log;
    LineMerger::Source source;
    Clock::time_point read_at;
  };

  void serve();
  /// Returns false if there was nothing to read.
  bool pass_on(Channel& channel);
  void drain();
  void show(int stream, const std::string& text);
  LineMerger& merger_for(int stream);

  std::deque<Channel> channels_;
  LineMerger mergers_[2];
  bool shares_file_;
  std::atomic<bool> muted_ = false, unread_ = false;

  const WakeupFd wakeup_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::pair<std::string, int>> announcements_;
  bool finishing_ = false, finished_ = false;
  std::thread thread_;
};

}  // namespace plait::launcher
