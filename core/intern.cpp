#include "core/intern.h"

#include <mutex>
#include <string>
#include <unordered_set>

namespace plait {

const char* intern(std::string_view name) {
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  static std::mutex mutex;
  // Never destroyed: Python frees its last tensors after static objects are gone.
  static auto& names = *new std::unordered_set<std::string, Hash, std::equal_to<>>;
  const std::lock_guard lock(mutex);
  const auto found = names.find(name);
  return (found != names.end() ? found : names.emplace(name).first)->c_str();
}

}  // namespace plait
