// How long a thread has wanted a CPU and got none.
#pragma once

#include "tracer/format/profile.hpp"

namespace gputrace {

// The kernel's counters, with the present time as `watched_ns`. One that cannot be read is zero.
wire::CpuShortage read_cpu_shortage(int pid, int thread);

}  // namespace gputrace
