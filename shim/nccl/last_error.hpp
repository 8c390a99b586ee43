// NCCL's last error is one text for the whole process. Every warning overwrites it, and nothing clears it.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

// Records NCCL's last error, and samples the host's state.
void note_nccl_failure(const Call& call);
// Called when a communicator has been created successfully, which shows that the current last error was harmless.
void disregard_last_error(const Entry& entry);

}  // namespace gputrace::shim
