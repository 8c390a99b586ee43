// The part of missing-rank that works from the stacks that `gputrace attach` took.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

// Moves the finding to where the process is now, if that is known.
void add_present_place(const Diagnosis& diagnosis, const Process& process, Finding& finding);

// For ranks that were started without the shim.
void check_waiting_stacks(Diagnosis& diagnosis);

}  // namespace gputrace
