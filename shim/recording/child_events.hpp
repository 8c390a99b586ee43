// Who ended whom. The latest events matter most, and a launcher that lives for weeks has only a small trace.
#pragma once

#include "shim/recording/session.hpp"

namespace gputrace::shim {

// Only under a Note.
void record_child_event(int pid, wire::ChildAction action, int signal);

}  // namespace gputrace::shim
