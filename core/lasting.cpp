#include "core/lasting.h"

#include <mutex>
#include <set>
#include <string>

namespace plait {

const char* lasting(std::string_view name) {
  static std::mutex mutex;
  // Never destroyed: Python frees its last tensors after static objects are gone.
  static auto& names = *new std::set<std::string, std::less<>>;
  const std::lock_guard lock(mutex);
  const auto found = names.find(name);
  return (found != names.end() ? found : names.emplace(name).first)->c_str();
}

}  // namespace plait
