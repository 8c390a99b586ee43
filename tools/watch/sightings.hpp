// Where the threads of a quiet process are, and whether it is idle. A wait in Gloo, in the store or in a data loader
// makes no call that the shim could record, so it is read from outside.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

// Appends ThreadStacks and a SightedProcess: those that `gputrace run` saved, or for a live process on this host that
// has long been quiet, those of two quick looks. Does nothing if the process has got further since, to a pack, or to a
// trace that has ThreadStacks already. Several threads may call it at once.
// Also appends the samples of its pauses.
// `path` is where the trace was found. A spool file's `trace.path` is on a network that may have stalled.
void add_sighting(Trace& trace, const std::string& path);

}  // namespace gputrace
