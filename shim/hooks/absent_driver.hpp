// A static CUDA runtime that finds no driver makes no call that the shim could see.
#pragma once

namespace gputrace::shim {

// At exit, records a failed start if the pending dlerror, which that runtime never reads, is about the driver.
void note_if_driver_was_absent();

}  // namespace gputrace::shim
