// Reads what needs the GIL. A CUDA call seldom has it, so this waits until the main thread is back in Python.
#pragma once

namespace gputrace::shim {

void request_survey();

}  // namespace gputrace::shim
