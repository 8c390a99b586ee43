// What one trace cannot show.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// Completes the provenance of a process that is otherwise imported.
void read_limits(const Trace& trace, Process& process);

}  // namespace gputrace
