// Copies one thread's registers and stack, stopping only that thread, and only for the copy.
#pragma once

#include <functional>
#include <vector>

#include "tools/attach/remote_memory.hpp"

namespace gputrace {

struct ThreadCapture {
  uint64_t program_counter = 0;  // Zero if the thread could not be captured.
  uint64_t stack_pointer = 0;
  std::vector<uint64_t> registers;  // In DWARF's order; empty if the thread was not stopped.
  std::string stack;                // From the stack pointer up.
  int64_t paused_ns = 0;
  bool interrupted = false;  // It was stopped by us, and not by a signal.
  bool refused = false;      // The kernel did not allow ptrace.
};

// Calls `while_still` once, during the pause if there is one. Only a thread of the process that `memory` belongs to is
// stopped, so the caller must have checked, after opening `memory`, that the pid was still its target's.
ThreadCapture capture_thread(int pid, int thread, const RemoteMemory& memory,
                             const std::function<void(const ThreadCapture&)>& while_still);

}  // namespace gputrace
