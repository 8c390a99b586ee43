// Decides whether a failure is a process's own, or only the end of a wait for others. Unfinished GPU work alone does
// not make a process a victim, since there nearly always is some.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

// Sets each incident's kind, and when the process gave up waiting.
void classify_incidents(const Job& job, Process& process);

bool was_asked_to_stop(const Process& process);

bool waits_for_other_ranks(const Process& process, const Wait& wait);

}  // namespace gputrace
