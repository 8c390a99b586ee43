// Reads the limits and counters of the host, without privileges or allocation, and without touching a remote mount.
#pragma once

#include "tracer/values/host_facts.hpp"

namespace gputrace {

// As the calling process sees them.
HostSample sample_host();

}  // namespace gputrace
