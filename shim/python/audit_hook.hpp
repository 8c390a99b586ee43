// Sees Python's exceptions through an audit hook, which changes nothing in the job's program.
#pragma once

namespace gputrace::shim {

// Call this before the interpreter has started.
void watch_starting_python();
// With the GIL held, for an interpreter that could not be watched from its start.
void watch_running_python();

// Call this when a C++ exception is on its way into Python, where it may be caught and never formatted.
void inspect_when_python_catches();

}  // namespace gputrace::shim
