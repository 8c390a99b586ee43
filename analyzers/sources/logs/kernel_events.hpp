// A kernel's log is about a whole host over a long time. This finds what in it concerns the job.
#pragma once

#include "analyzers/model/finding.hpp"
#include "analyzers/sources/logs/people.hpp"

namespace gputrace {

// Attaches each event to its process. If that process is unknown, a stand-in is added for it.
void add_kernel_events(const Logs& logs, int64_t shift_ns, std::vector<std::unique_ptr<Process>>& processes,
                       std::vector<Gap>& gaps);

// A scheduler's line says that the job ran out of RAM, but not who died of it.
void add_memory_kill(const Logs& logs, std::vector<std::unique_ptr<Process>>& processes);

}  // namespace gputrace
