// Reads a trace's totals of time and memory.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// Needs the process's allocations. Of each kind of place, it keeps the `most_sites` that weigh most.
void import_profile(const Trace& trace, size_t most_sites, Process& process);

}  // namespace gputrace
