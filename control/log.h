#pragma once

#include <string>

namespace plait {

/// Logs a step in the life of a job through glog, if GLOG_v is 1 or more. It is not for hot paths.
void log_event(const std::string& event, const char* file = __builtin_FILE(),
               int line = __builtin_LINE());

/// The value of GLOG_v.
int log_verbosity();

/// Logs through glog, whatever GLOG_v is.
void log_always(const std::string& text, const char* file = __builtin_FILE(),
                int line = __builtin_LINE());

}  // namespace plait
