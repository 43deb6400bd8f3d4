#include "core/error.h"

namespace plait::detail {

void assertion_failed(const char* condition, const char* file, int line) {
  throw std::logic_error(
      text("a bug in plait, please report it: {} does not hold at {}:{}", condition, file, line));
}

}  // namespace plait::detail
