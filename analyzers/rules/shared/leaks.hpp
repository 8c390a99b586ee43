// Words for memory that grows with every step.
#pragma once

#include "analyzers/profile/memory_use.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// "grew by 256 MiB in each step, from step 3 to 60"
std::string describe(const Growth& growth);
// Adds the line that grew, and the fix. Returns that line's site, if one is known.
Site explain_growth(const Analysis& analysis, const Process& process, const MemoryProfile& memory, Finding& finding);

}  // namespace gputrace
