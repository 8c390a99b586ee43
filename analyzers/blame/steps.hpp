// The steps by which a job is assembled, in their order. Each fills in the model further.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

// Parents, launchers, and what parents saw of their children's ends.
void link_families(Job& job);

void join_communicators(Job& job);

// Worlds and ranks.
void assign_ranks(Job& job);

void align_clocks(Job& job);

// Decides which errors and exceptions mattered. Most are handled, and are evidence at most.
void find_incidents(Job& job);

// Adds the waits that only a stack shows, and closes those whose polls stopped before the process did.
void complete_waits(const Job& job, Process& process);

// Who failed, who gave up waiting, who was stopped, and which failures the job got over.
void decide_fates(Job& job);

}  // namespace gputrace
