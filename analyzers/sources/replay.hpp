// Goes through a trace's calls in order, to learn what had finished and what each thread was left waiting for.
#pragma once

#include "analyzers/sources/stream_order.hpp"

namespace gputrace {

// Fills the members' operations and times, and the process's progress, batches and waits.
StreamOrder replay(const Trace& trace, size_t most_batches, Process& process);

}  // namespace gputrace
