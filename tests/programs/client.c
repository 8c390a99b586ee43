// Built against each major version of the runtime.
#include <cuda_runtime_api.h>

int allocate(void) {
  void* memory = 0;
  return cudaMalloc(&memory, 1024);
}

// The last error belongs to one copy of the runtime, so these two show which copy a call went to.
// The factor keeps the compiler from making tail calls.
int fail(void) { return cudaSetDevice(99) * 1000; }
int last_error(void) { return cudaGetLastError() * 1000; }
