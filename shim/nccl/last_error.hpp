// NCCL's last error is one text for the whole process. Every warning overwrites it, and nothing clears it.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

// Records the text, and looks at the host.
void note_nccl_failure(const Call& call);
// A communicator has come up, so whatever the text says now did no harm.
void disregard_last_error(const Entry& entry);

}  // namespace gputrace::shim
