// What nvcc's generated constructors register. Nothing reaches the driver until a kernel or variable is used.
#pragma once

#include "runtime/runtime.h"

namespace sim {

// Takes a host stub. Anything else is taken to be a cudaKernel_t already, for the driver to check.
cudaError_t find_kernel(const void* stub_or_kernel, CUkernel& kernel);
cudaError_t find_variable(const void* host_variable, CUdeviceptr& address, size_t& size);

}  // namespace sim
