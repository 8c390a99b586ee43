// Whether the kernel's out-of-memory killer was behind a death. Its counters name nobody, so this goes by time.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

struct MemoryKill {
  HostSample sample;  // The first that shows it.
  int64_t count;
  bool is_of_cgroup;  // Otherwise only the whole host's counter or log shows it.
  bool is_certain;
};

// For the process itself, which a SIGKILL ended or which vanished.
std::optional<MemoryKill> memory_kill_of(const Job& job, const Process& process);
// For the child whose death was the occasion of this sample of its parent's.
std::optional<MemoryKill> memory_kill_of_child(const Job& job, const Process& parent, const HostSample& death);

// Its cgroup's counter was read before and after its death, and had not risen.
bool was_spared_by_memory_killer(const Job& job, const Process& process);

}  // namespace gputrace
