// Which lines of logs, and which entries of dumps, stand behind a finding.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

// Whether a process that it accuses or points at left no trace.
bool rests_on_logs(const Job& job, const Finding& finding);

// Lists those of its first culprits, and of one victim, and adds them to its evidence.
void add_citations(Finding& finding);

}  // namespace gputrace
