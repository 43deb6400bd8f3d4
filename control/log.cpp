#include "control/log.h"

#include <glog/logging.h>
#include <unistd.h>

#include <mutex>

#include "control/system.h"

namespace plait {

void log_event(const std::string& event, const char* file, int line) {
  if (FLAGS_v >= 1) log_always(event, file, line);
}

void print_line(const std::string& line, bool is_error) {
  if (!line.empty()) write_all(is_error ? STDERR_FILENO : STDOUT_FILENO, line + "\n");
}

int log_verbosity() { return FLAGS_v; }

void log_always(const std::string& text, const char* file, int line) {
  // glog belongs to the whole process, so it is left alone unless the user asks for its output.
  static std::once_flag started;
  std::call_once(started, [] {
    if (google::IsGoogleLoggingInitialized()) return;
    if (FLAGS_log_dir.empty()) FLAGS_logtostderr = true;
    google::InitGoogleLogging("plait");
  });
  google::LogMessage(file, line).stream() << text;
}

}  // namespace plait
