// Looks at the host: once when the trace gets its file, and again when something fails.
#pragma once

#include "shim/recording/session.hpp"
#include "tracer/values/host_facts.hpp"

namespace gputrace::shim {

// Limits and counters. All of these do nothing while there is no file, and are safe in a signal handler.
void note_host(const Note& note, int child_pid = 0, int child_signal = 0);
// The same, and the kernel's log, and the network if the process uses NCCL. A storm of failures gets few looks.
void note_host_after_failure(const Note& note, int child_pid = 0, int child_signal = 0);
// From now on, the network matters.
void note_first_links(const Note& note);
void note_gpu_health(const Note& note, std::span<const GpuHealth> gpus);

}  // namespace gputrace::shim
