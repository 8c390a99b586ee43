// Guesses which processes are missing from a gathering whose members are not recorded.
#pragma once

#include "analyzers/blame/gatherings.hpp"

namespace gputrace {

// Fills in the entry's absences, and marks them as uncertain.
void add_candidates(const Job& job, Gatherings::Entry& entry);

// Whether one of the program's own threads waits, and not just a watchdog.
bool has_strong_wait(const Process& process);

// Whether the launch counts of the process's kernels are complete.
bool counts_launches(const Process& process);

// In a process with a thread for each GPU: a member whose thread waits for nothing, while another's does.
const Member* member_of_free_thread(const Process& process);

}  // namespace gputrace
