// What the other stand-ins need from the stand-in driver beyond CUDA's public API.
#pragma once

#include <cuda.h>

#include <functional>

namespace sim {

// Work on a stream. It is called until it stops returning CUDA_ERROR_NOT_READY; any other error faults the context.
// It runs under the driver's lock, so it must neither block nor call CUDA. Each launch of a graph runs a fresh copy.
using Work = std::function<CUresult()>;

// Stands in for a kernel's device code.
struct KernelBody {
  Work work;
  std::function<bool()> is_aborted;  // If so the kernel ends, even one that --kernel makes hang.
};

// What the driver tells a profiler.
struct Profiler {
  // Before a call, with no result, and after it. No lock is held. `arguments` lie as in a struct.
  void (*call)(const char* name, const void* arguments, const CUresult* result, CUcontext context, const char* kernel);
  // At a launch, under the driver's lock. Returns the work that stands for the kernel from then on.
  Work (*time_kernel)(Work kernel, const char* name, CUdevice device, uint64_t stream);
};

struct BackDoor {
  // cuGetProcAddress, out of an interposer's sight.
  void* (*resolve)(const char* name, int version, bool per_thread);
  // Gives the calling thread's next kernel launch something to do. This stands in for NCCL's device code.
  void (*set_next_kernel_body)(KernelBody body);
  // For use inside such a body: where these bytes are kept, or null if the kernel's GPU cannot reach them.
  char* (*reach)(const void* address, size_t size);
  // There is one place for a profiler, and null frees it. False if it is taken.
  bool (*set_profiler)(const Profiler* profiler);
  CUdevice (*device_of)(CUcontext context);
};

constexpr const char* kBackDoorSymbol = "simulatedDriverBackDoor";

}  // namespace sim
