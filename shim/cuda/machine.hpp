// Records the GPUs and the driver when CUDA starts, and who holds a GPU's memory when it runs out.
#pragma once

#include "shim/api/api.hpp"

namespace gputrace::shim {

// After any call, until CUDA is ready.
void note_initialisation(const Entry& entry, int result);

// A static runtime that is too new for the driver gives up without a failing call. Only its requests show it.
void note_driver_request(int version);

void note_memory_state(int ordinal);

}  // namespace gputrace::shim
