// Imports what was seen of a process from outside: by `gputrace attach`, or while it was watched.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// Snapshots are stored as records of a trace, so that packs carry them. Does nothing if the trace holds none.
void import_snapshot(const Trace& trace, Process& process);

}  // namespace gputrace
