#pragma once

#include <string>

namespace plait {

/// A line of the user's program. Whoever makes one keeps it for the life of the process, so any
/// thread may hold a pointer to it. A null pointer is an unknown line.
struct Site {
  std::string file;
  int line = 0;
  /// The library's function that the line called, if that is known.
  std::string call;
};

/// "train.py:41", without the file's folders.
inline std::string name_of(const Site* site) {
  if (site == nullptr) return "?";
  return site->file.substr(site->file.rfind('/') + 1) + ":" + std::to_string(site->line);
}

}  // namespace plait
