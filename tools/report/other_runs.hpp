// A command is about one run, so the user must hear of others that the paths named.
#pragma once

#include "tools/report/selection.hpp"

namespace gputrace {

// Only for a selection that has other runs.
std::string other_runs_text(const Selection& selection);

// On stderr, if there are any. For commands whose output has no place for gaps.
void mention_other_runs(const Selection& selection);

}  // namespace gputrace
