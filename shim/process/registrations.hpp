// The fat binaries and kernels that libraries register with the CUDA runtime as they are loaded.
#pragma once

#include "shim/loader/loader.hpp"

namespace gputrace::shim {

void register_binary(const void* handle, const void* image);
void register_function(const void* stub, const void* binary, const char* name);

struct RegisteredKernel {
  const char* name;
  const void* image;
};

// Nothing if the stub was never registered, or its library has been unloaded.
std::optional<RegisteredKernel> registered_kernel(const void* stub);
uint32_t fat_binaries_in(const LoadedObject& object);

}  // namespace gputrace::shim
