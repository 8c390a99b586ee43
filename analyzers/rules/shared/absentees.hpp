// What the rules about waiting have in common.
#pragma once

#include "analyzers/blame/departure.hpp"
#include "analyzers/describe/waits.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// Those that had ended, or were ended, before anything else went wrong, and were missed. The other absentees were alive
// while the others waited, for all that is known.
Processes departed_absentees(const Analysis& analysis);

// With the GPU of its first communicator.
Culprit as_culprit(const Process& process);

// What the stall waits for may be a rank of which there is no evidence.
bool may_wait_for_untraced(const Analysis& analysis, const Stall& stall);

// Why these ranks and not the others, as a line of evidence. Empty for a clear vote.
std::string describe(const Departure& departure);

// What to do about a SIGKILL that no launcher sent.
std::string advice_on_kill(const Job& job, const Process& process);

}  // namespace gputrace
