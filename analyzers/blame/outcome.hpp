// How the job as a whole ended, and what the evidence cannot show.
#pragma once

#include "analyzers/blame/wait_graph.hpp"
#include "analyzers/model/finding.hpp"

namespace gputrace {

// `is_stuck_for_good` means that a finding of error severity says why the job's waits can never end.
Ending ending_of(const Job& job, const WaitGraph& waits, bool is_stuck_for_good);

// Lists what the evidence cannot show, so that missing evidence is never reported as "no problems".
std::vector<Gap> find_gaps(const Job& job, const WaitGraph& waits, const Findings& findings, Ending ending);

// For how long no process of the job has made a call or used a CPU. Zero before it has begun its GPU work.
int64_t standstill_ns(const Job& job);

}  // namespace gputrace
