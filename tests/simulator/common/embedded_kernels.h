// For the stand-in libraries that carry kernels: registers their generated fat binary as nvcc's code would.
#pragma once

#include <cuda_runtime_api.h>

extern "C" {
extern char sim_fat_binary_wrapper[];
void** __cudaRegisterFatBinary(void* wrapper);
void __cudaRegisterFunction(void** handle, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*);
}

namespace sim {

// Returns what stands for the kernel in runtime calls: the address of its name.
inline const void* register_kernel(const char* name) {
  static void** const handle = __cudaRegisterFatBinary(sim_fat_binary_wrapper);
  __cudaRegisterFunction(handle, name, nullptr, name, -1, nullptr, nullptr, nullptr, nullptr, nullptr);
  return name;
}

}  // namespace sim
