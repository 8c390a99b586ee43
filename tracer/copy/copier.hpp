// The process that copies one spool file to where the trace was asked for. Only it ever waits for that file system.
#pragma once

namespace gputrace {

// Returns when the writer is gone. It removes the spool file if all of it has arrived, and on the way delivers or
// clears what earlier copiers have left in the same folder.
void run_copier(const char* spool_file);

}  // namespace gputrace
