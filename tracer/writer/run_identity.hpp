// Which run, attempt and rank this process is, found without changing its environment.
#pragma once

#include "tracer/format/layout.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {

void identify_process(wire::Identity& identity);

// The part that a job may still change after its start.
void identify_rank(wire::Identity& identity);
bool has_rank_variable();
// False for the commands that a rank runs, which inherit its variables.
bool was_started_as_rank();

// For the header's field of that name.
uint64_t job_array();

// An id that the user or a scheduler has given to all processes of this run; empty if there is none.
FixedText<96> shared_run_id();
// The id that `gputrace run` gives to its command.
FixedText<96> choose_run_id();

}  // namespace gputrace
