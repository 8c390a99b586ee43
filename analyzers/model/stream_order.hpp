// What is known to have finished on the GPU, learned only from the job's own waits and polls.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

// Device, handle, and the thread if it is a per-thread stream.
using StreamKey = std::tuple<int, uint64_t, int>;

std::optional<StreamKey> stream_of(const Event& event);

// The device of the call's stream or event. A watchdog thread's current device says nothing about what it polls.
int device_concerned(const Event& event);

// Fills the members' operations, `unfinished` and `finished_until`.
void read_operations(Process& process);

}  // namespace gputrace
