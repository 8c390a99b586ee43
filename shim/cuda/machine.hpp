// Records the GPUs and the driver when CUDA starts, and their state when something fails.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

// Call it after every CUDA call until CUDA has started. Returns true once, for the call that finds it started.
bool note_initialisation(const Call& call);
// Records what NVML knows, once the trace has a file. A helper process that only probes for GPUs never pays for this.
void add_physical_gpus();
// For an injection, which may come long after CUDA has started.
void look_for_initialised_driver();

// A static runtime that is too new for the driver gives up without a failing call. Only its requests show it.
bool driver_will_be_refused(int runtime_version);
void note_refused_driver(int runtime_version);

// After a failure that may be the machine's: looks at the GPUs and the host again.
void examine_machine();
void note_if_out_of_memory(Call& call);

// The runtime unloads a driver that is too old for it, and then it is too late to ask.
void remember_driver_version(const void* driver_function);
// Zero if it is not known yet.
int driver_version_without_loader();

}  // namespace gputrace::shim
