// Times Python's garbage collector.
#pragma once

namespace gputrace::shim {

// Adds a function to gc.callbacks, once the job has imported that module. Needs the GIL.
void watch_collections();

}  // namespace gputrace::shim
