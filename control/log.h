#pragma once

#include <string>

namespace plait {

/// Logs a step in the life of a job through glog, if GLOG_v is 1 or more. It is not for hot paths.
void log_event(const std::string& event, const char* file = __builtin_FILE(),
               int line = __builtin_LINE());

/// Writes a line straight to stderr or stdout, unless it is empty. Unlike Python's streams, it
/// needs no lock that a busy rank may hold, so it suits `ProgramCallbacks::print`.
void print_line(const std::string& line, bool is_error);

/// The value of GLOG_v.
int log_verbosity();

/// Logs through glog, whatever GLOG_v is.
void log_always(const std::string& text, const char* file = __builtin_FILE(),
                int line = __builtin_LINE());

}  // namespace plait
