// A runtime that finds the driver as NVIDIA's does, so that the shim sees a call at both layers.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "tests/benchmarks/null/kernel.hpp"

namespace {

decltype(&cuLaunchKernel) launch_kernel;
decltype(&cuMemAlloc) allocate;
decltype(&cuEventQuery) query_event;

void load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fprintf(stderr, "%s\n", dlerror());
    abort();
  }
  const auto resolve = reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(library, "cuGetProcAddress_v2"));
  resolve("cuLaunchKernel", reinterpret_cast<void**>(&launch_kernel), CUDA_VERSION, 0, nullptr);
  resolve("cuMemAlloc", reinterpret_cast<void**>(&allocate), CUDA_VERSION, 0, nullptr);
  resolve("cuEventQuery", reinterpret_cast<void**>(&query_event), CUDA_VERSION, 0, nullptr);
}

}  // namespace

extern "C" void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  load_driver();
  return &handle;
}

extern "C" void __cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*, dim3*,
                                       int*) {}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return static_cast<cudaError_t>(query_event(event)); }

cudaError_t cudaMalloc(void** address, size_t size) {
  return static_cast<cudaError_t>(allocate(reinterpret_cast<CUdeviceptr*>(address), size));
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  auto* function = &static_cast<null_cuda::Stub*>(const_cast<void*>(stub))->function;
  return static_cast<cudaError_t>(launch_kernel(reinterpret_cast<CUfunction>(function), grid.x, grid.y, grid.z, block.x,
                                                block.y, block.z, shared, stream, arguments, nullptr));
}
