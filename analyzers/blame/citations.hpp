// Finds the log lines and dump entries that support a finding.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

// Whether a process that the finding accuses or points at left no trace.
bool rests_on_logs(const Job& job, const Finding& finding);

// Lists the citations of the finding's first culprits and of one victim, and adds them to its evidence.
void add_citations(Finding& finding);

}  // namespace gputrace
