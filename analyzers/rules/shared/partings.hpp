// Says why two sides of a communicator have parted, in the terms of the user's program.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

// If the reason is known, it becomes the finding's summary, place and fix, and the old summary becomes the first
// evidence. `odd` is the accused side, if there is one. The first member of each side must still have that collective.
void explain_parting(const Analysis& analysis, const Members& odd, const Members& usual, uint64_t sequence,
                     Finding& finding);

// For ranks that ended after different numbers of steps, where `behind` has no call to compare.
void explain_early_end(const Analysis& analysis, const Processes& behind, const Processes& ahead, Finding& finding);

}  // namespace gputrace
