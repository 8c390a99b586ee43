// Decides whether the kernel's OOM killer caused a death. Its counters name no process, so kills are matched by time.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

struct MemoryKill {
  HostSample sample;  // The first sample that shows the kill.
  int64_t count;
  bool is_of_cgroup;  // Otherwise only the whole host's counter or log shows it.
  bool is_certain;
};

// For the process itself, which a SIGKILL ended or which vanished.
std::optional<MemoryKill> memory_kill_of(const Job& job, const Process& process);
// For a child of `parent`. `death` is the sample that the parent took when it saw the child end.
std::optional<MemoryKill> memory_kill_of_child(const Job& job, const Process& parent, const HostSample& death);

// Whether the cgroup's OOM-kill counter was read before and after the process's death, and had not risen.
bool was_spared_by_memory_killer(const Job& job, const Process& process);

}  // namespace gputrace
