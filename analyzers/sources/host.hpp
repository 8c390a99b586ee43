// Reads what a trace holds about its host.
#pragma once

#include "analyzers/model/host.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

HostEvidence import_host(const Trace& trace);

}  // namespace gputrace
