// Imports a trace, from a file or a pack.
#pragma once

#include <memory>

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// How much of a process's past the model keeps. Its waits come from all events that were read.
struct ImportBudget {
  size_t calls;
  size_t operations;  // Of each communicator or channel.
  size_t batches;
  size_t sites;  // Of time, and of each GPU's memory.

  // Keeps a job of any size within about a gigabyte; a small one is kept whole.
  static ImportBudget for_one_of(size_t processes);
};

std::unique_ptr<Process> import_trace(Trace trace, const ImportBudget& budget);

}  // namespace gputrace
