// Blanks what may be private in a trace: messages, source lines, folder names and addresses.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

void redact(Trace& trace);

}  // namespace gputrace
