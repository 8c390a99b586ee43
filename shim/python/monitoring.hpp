// What sys.monitoring tells the shim from Python 3.12 on: caught exceptions, and new process groups. Needs the GIL.
#pragma once

namespace gputrace::shim {

// Does nothing on an older Python, or if other tools hold the ids. Can be called again, as more is imported.
void start_monitoring();

}  // namespace gputrace::shim
