// Schedules the reading of whatever needs the GIL. A CUDA call seldom holds it, so this is a pending call, which runs
// when the main thread is back in Python.
#pragma once

namespace gputrace::shim {

void request_survey();

}  // namespace gputrace::shim
