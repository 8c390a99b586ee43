// NVML talks to every GPU of the host, and a faulty one can block it for minutes. So it is called on a thread of our
// own, for which the job waits a second at most. After one timeout it is not called again.
#pragma once

#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace::shim {

struct HostGpus {
  PhysicalGpus gpus;
  char driver_release[96];
};

struct GpuMemory {
  wire::MemoryState state;  // Its index says which GPU is meant.
  wire::MemoryHolder holders[32];
  size_t holder_count;
};

// Null if NVML is absent, switched off or late. These use the dynamic loader, so call them outside any Note.
const HostGpus* ask_nvml_for_gpus();
// Empty if NVML is absent, switched off or late. The first answer comes with the list of GPUs, and so costs no second
// start of NVML.
std::span<const GpuHealth> first_gpu_health();
std::span<const GpuHealth> ask_nvml_for_health();
// Leaves `memory` as it is if NVML is absent, switched off or late.
void ask_nvml_for_memory(GpuMemory& memory);

}  // namespace gputrace::shim
