// The part of a report that comes from `gputrace attach`: what processes hold, and their stacks, with equal ones
// folded.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

struct FoldedStack {
  Processes processes;
  size_t threads = 0;
  std::string thread_name;
  bool is_main = false;
  std::vector<Frame> frames;  // Of the first of them, innermost first.
};

// Main threads first. Those that run only libraries' code are left out unless `every_thread`.
std::vector<FoldedStack> fold_stacks(const Report& report, bool every_thread);

std::vector<std::string> gpu_libraries(const Process& process);
// Empty if the report has no snapshot.
std::string snapshots_text(const Report& report);

}  // namespace gputrace
