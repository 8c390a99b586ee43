// Decides which errors and exceptions mattered. Most are handled, and are evidence at most.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

// Needs the process's ending and parent.
void find_incidents(Process& process);

// A worker's exception that its parent raised again is the worker's incident, and only second-hand the parent's.
void adopt_relayed_failures(Process& child, Process& parent);

// It failed because it waited for other ranks, or lost them.
bool is_victim_of_wait(const Process& process);

}  // namespace gputrace
