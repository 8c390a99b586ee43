// What the rules about waiting have in common.
#pragma once

#include "analyzers/blame/departure.hpp"
#include "analyzers/describe/waits.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// The absentees that had ended, or were killed, before anything else went wrong. As far as is known, the other
// absentees were alive during the wait.
Processes departed_absentees(const Analysis& analysis);

// The process as a culprit, with the GPU of its first communicator.
Culprit as_culprit(const Process& process);

// Whether the stall may be waiting for a rank of which there is no evidence.
bool may_wait_for_untraced(const Analysis& analysis, const Stall& stall);

// A line of evidence that says why these ranks are blamed and not the others. Empty for a clear vote.
std::string describe(const Departure& departure);

// What to do about a SIGKILL that no launcher sent.
std::string advice_on_kill(const Job& job, const Process& process);

}  // namespace gputrace
