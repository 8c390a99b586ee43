// What a thread of another process is blocked on, by the system call that it is in.
#pragma once

#include "tracer/values/occupation.hpp"

namespace gputrace {

Occupation occupation_of(int pid, int thread);

}  // namespace gputrace
