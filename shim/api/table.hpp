// The lines of table.def as data, and the start of recording, which names them in the trace.
#pragma once

#include "shim/base/entry.hpp"

namespace gputrace::shim {

std::span<const Api> runtime_apis();
std::span<const Api> driver_apis();
std::span<const Api> nccl_apis();

// For a call that only asks a question, and for one that does GPU work. False if the call is not to be recorded.
bool start_probing();
bool start_recording();

}  // namespace gputrace::shim
