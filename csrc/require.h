#pragma once

#include <stdexcept>

namespace foredraft {

// Guards an entry point. Python sees the failure as a ValueError.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

}  // namespace foredraft
