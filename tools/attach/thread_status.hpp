// What /proc says of one thread of another process.
#pragma once

#include <fmt/core.h>

#include "tools/attach/target.hpp"

namespace gputrace {

inline std::string thread_status(int pid, int thread) { return read_proc(pid, fmt::format("task/{}/status", thread)); }

// The last of its ids is the one in its own PID namespace.
inline int innermost_id(std::string_view status, int thread) {
  const std::string_view ids = status_field(status, "NSpid");
  return parse_integer(slice(ids, ids.rfind('\t') + 1)).value_or(thread);
}

}  // namespace gputrace
