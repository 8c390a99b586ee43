// Reads a trace's totals and names, which outlive its rings.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// Before the trace's events are thinned out.
void import_history(const Trace& trace, Process& process);
// After the process's calls have been read.
void import_graphs(const Trace& trace, Process& process);

}  // namespace gputrace
